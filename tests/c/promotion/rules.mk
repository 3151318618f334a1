promotion_LDLIBS = -lrdmacm -libverbs -luring

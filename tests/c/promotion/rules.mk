promotion_LDLIBS = -lrdmacm -libverbs

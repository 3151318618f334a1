fabric_LDLIBS = -lrdmacm -libverbs

# The library is preloaded, as for any program of rdma-core's.
rsockets_LDLIBS = -lrdmacm

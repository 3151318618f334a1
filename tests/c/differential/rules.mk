differential_LDLIBS = -luring -lseccomp

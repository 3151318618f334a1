# The same scenarios through the r* calls. Built only by name, because it links with the library.
LIBRARY_FOLDER ?= $(ROOT)/target/release

ifneq ($(filter stress-rsocket,$(MAKECMDGOALS)),)
VARIANTS += stress-rsocket:stress
stress-rsocket_CFLAGS = -DUSE_RSOCKET
stress-rsocket_LDLIBS = -L$(LIBRARY_FOLDER) -lrsrs
endif

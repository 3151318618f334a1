/* Stands between the library and libibverbs. It includes none of its headers, so that one
 * form of wrapper fits every function. */
#include <dlfcn.h>
#include <stdatomic.h>

#include "fabric.h"

static atomic_long calls_left = -1, registrations;
static const char *_Atomic failed;

void shim_fail_from(long call)
{
    calls_left = call;
}

const char *shim_failed(void)
{
    return failed;
}

long shim_registrations(void)
{
    return registrations;
}

/* The library looks its functions up in this handle, and so finds the wrappers first. */
void *dlopen(const char *file, int mode)
{
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    bool redirects = file && !strcmp(file, "libibverbs.so.1") && !getenv("TEST_WITHOUT_SHIM");
    return real(redirects ? NULL : file, mode);
}

/* Calls from one RDMA library to the other are passed through unchanged. */
static bool fails(const char *name, void *caller)
{
    Dl_info place;
    if (!dladdr(caller, &place) || !strstr(place.dli_fname, "librsrs"))
        return false;
    registrations += !strcmp(name, "ibv_reg_mr");
    if (calls_left-- == 0)
        failed = name;
    return failed == name;
}

#define WRAP(name, failure)                                                    \
    long name(long a, long b, long c, long d, long e)                          \
    {                                                                          \
        long (*real)(long, long, long, long, long) = dlsym(RTLD_NEXT, #name);  \
        if (!fails(#name, __builtin_return_address(0)))                        \
            return real(a, b, c, d, e);                                        \
        errno = EIO;                                                           \
        return failure;                                                        \
    }

WRAP(ibv_query_device, EIO)
WRAP(ibv_alloc_pd, 0)
WRAP(ibv_reg_mr, 0)
WRAP(ibv_create_comp_channel, 0)
WRAP(ibv_create_cq, 0)
WRAP(ibv_get_device_list, 0)
WRAP(ibv_open_device, 0)
WRAP(ibv_create_qp, 0)
WRAP(ibv_modify_qp, EIO)

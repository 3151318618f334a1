/* Prints which calls a program finds when it looks for them: by weak reference, and by dlsym for each argument. Then it
 * uses calls that an old glibc has in libraries which this program has not linked. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#define WEAK(name)                                                                                 \
    extern char weak_##name __asm__(#name) __attribute__((weak));                                  \
    printf("weak %s %d\n", #name, &weak_##name != NULL)

int main(int argc, char **argv)
{
    WEAK(pidfd_spawnp);
    WEAK(close_range);
    WEAK(memfd_create);
    for (int i = 1; i < argc; i++)
        printf("dlsym %s %d\n", argv[i], dlsym(RTLD_DEFAULT, argv[i]) != NULL);

    /* A plug-in's reference is bound in this order. */
    void *own = dlopen("librt.so.1", RTLD_NOW), *first = dlsym(RTLD_DEFAULT, "shm_open");
    int (*open_shared)(const char *, int, int) = first ? first : dlsym(own, "shm_open");
    return open_shared("/rsrs-absent", O_RDONLY, 0) == -1 && errno == ENOENT ? 0 : 1;
}

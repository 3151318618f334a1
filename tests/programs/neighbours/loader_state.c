// The first call of a rarely used hook must leave the loader's lock and its error message alone.
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <string.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef PLUGIN
static void *make_first_calls(void *unused)
{
    assert(timerfd_create(CLOCK_MONOTONIC, 0) >= 0);
    pid_t child;
    char *arguments[] = {"true", NULL};
    assert(posix_spawnp(&child, "true", NULL, NULL, arguments, NULL) == 0);
    assert(waitpid(child, NULL, 0) == child);
    return unused;
}

// The loader's lock is held meanwhile.
__attribute__((constructor)) static void wait_for_a_thread(void)
{
    pthread_t thread;
    assert(pthread_create(&thread, NULL, make_first_calls, NULL) == 0);
    assert(pthread_join(thread, NULL) == 0);
}
#else
int main(void)
{
    alarm(60);
    assert(!dlopen("./absent.so", RTLD_NOW));
    assert(opendir("."));
    const char *message = dlerror();
    assert(message && strstr(message, "absent.so"));
    assert(dlopen("./plugin.so", RTLD_NOW));
}
#endif

#include "case.h"

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MAX_ENTRIES = 1024, EXIT_USAGE = 2 };

struct entry {
    const char *name;
    const char *tags;
    void (*run_case)(void);
    void (*run_role)(char **);
    bool has_failed;
};

static struct entry entries[MAX_ENTRIES];
static size_t entry_count;
static const char *running = "main";

static struct entry *find(const char *name, bool role)
{
    for (size_t i = 0; i < entry_count; i++)
        if (strcmp(entries[i].name, name) == 0 && (entries[i].run_role != NULL) == role)
            return &entries[i];
    return NULL;
}

static void add(struct entry entry)
{
    if (find(entry.name, entry.run_role != NULL))
        FAIL("%s is defined twice", entry.name);
    CHECK_LT(entry_count, MAX_ENTRIES);
    entries[entry_count++] = entry;
}

void case_register(const char *name, const char *tags, void (*run)(void))
{
    add((struct entry){.name = name, .tags = tags, .run_case = run});
}

void role_register(const char *name, void (*run)(char **))
{
    add((struct entry){.name = name, .tags = "", .run_role = run});
}

const char *case_name(void)
{
    return running;
}

unsigned long long setting_number(const char *name, unsigned long long fallback)
{
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *rest;
    unsigned long long value = strtoull(text, &rest, 0);
    if (*rest)
        FAIL("%s=%s is not a number", name, text);
    return value;
}

static bool has_tag(const struct entry *entry, const char *tag)
{
    for (const char *word = entry->tags; *word; word += strspn(word, " ")) {
        size_t length = strcspn(word, " ");
        if (length == strlen(tag) && strncmp(word, tag, length) == 0)
            return true;
        word += length;
    }
    return false;
}

static bool is_listed(const struct entry *entry, const char *tag)
{
    return entry->run_case && (tag ? has_tag(entry, tag) : !has_tag(entry, "on-request"));
}

/* Leaves the child unreaped, so that its process group's number cannot be reused. */
static bool ends_in_time(pid_t child, const sigset_t *sigchld)
{
    struct timespec limit = {.tv_sec = setting_number("TEST_HANG_SECONDS", 30)};
    for (;;) {
        siginfo_t info = {0};
        CHECK_OK(waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT));
        if (info.si_pid == child)
            return true;
        if (sigtimedwait(sigchld, NULL, &limit) < 0 && errno == EAGAIN)
            return false;
    }
}

static bool passes(const struct entry *entry)
{
    sigset_t sigchld, none;
    sigemptyset(&none);
    sigemptyset(&sigchld);
    sigaddset(&sigchld, SIGCHLD);
    sigprocmask(SIG_BLOCK, &sigchld, NULL);

    fflush(NULL);
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, &none, NULL);
        signal(SIGPIPE, SIG_DFL);
        running = entry->name;
        entry->run_case();
        exit(EXIT_SUCCESS);
    }

    bool ended = ends_in_time(child, &sigchld);
    kill(-child, SIGKILL);
    int status;
    CHECK_OK(waitpid(child, &status, 0));
    if (!ended)
        printf("FAIL %s: hung\n", entry->name);
    else if (WIFSIGNALED(status))
        printf("FAIL %s: %s\n", entry->name, strsignal(WTERMSIG(status)));
    else
        printf("%s %s\n", status == 0 ? "ok" : "FAIL", entry->name);
    return ended && status == 0;
}

static void run(struct entry *entry)
{
    entry->has_failed |= !passes(entry);
}

static struct entry *require(const char *name, bool role)
{
    struct entry *entry = find(name, role);
    if (!entry) {
        fprintf(stderr, "no %s named %s\n", role ? "role" : "case", name);
        exit(EXIT_USAGE);
    }
    return entry;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--list") == 0) {
        for (size_t i = 0; i < entry_count; i++)
            if (is_listed(&entries[i], argv[2]))
                puts(entries[i].name);
        return EXIT_SUCCESS;
    }
    if (argc > 2 && strcmp(argv[1], "--role") == 0) {
        running = argv[2];
        require(argv[2], true)->run_role(argv + 3);
        return EXIT_SUCCESS;
    }

    for (int i = 1; i < argc; i++)
        run(require(argv[i], false));
    for (size_t i = 0; argc == 1 && i < entry_count; i++)
        if (is_listed(&entries[i], NULL))
            run(&entries[i]);

    /* Once more at the end, since a report shows only that. */
    int status = EXIT_SUCCESS;
    for (size_t i = 0; i < entry_count; i++) {
        if (entries[i].has_failed) {
            printf("failed: %s\n", entries[i].name);
            status = EXIT_FAILURE;
        }
    }
    return status;
}

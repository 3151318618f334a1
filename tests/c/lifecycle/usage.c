/* What the kernel says that this process uses. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lifecycle.h"

long count_entries(const char *folder)
{
    DIR *entries = opendir(folder);
    CHECK(entries != NULL);
    long count = 0;
    for (struct dirent *entry; (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}

long count_lines(const char *file)
{
    FILE *text = fopen(file, "r");
    CHECK(text != NULL);
    long count = 0;
    for (int letter; (letter = getc(text)) != EOF;)
        count += letter == '\n';
    fclose(text);
    return count;
}

long read_field(const char *file, const char *label)
{
    FILE *text = fopen(file, "r");
    CHECK(text != NULL);
    for (char line[256]; fgets(line, sizeof line, text);) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        fclose(text);
        return atol(line + strlen(label));
    }
    FAIL("%s has no %s", file, label);
}

long thread_switches(pid_t thread)
{
    char file[64];
    snprintf(file, sizeof file, "/proc/self/task/%d/status", thread);
    return read_field(file, "voluntary_ctxt_switches:") +
           read_field(file, "nonvoluntary_ctxt_switches:");
}

void mark_trace(const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/mark-%s", name);
    CHECK_ERRNO(access(path, F_OK), ENOENT);
}

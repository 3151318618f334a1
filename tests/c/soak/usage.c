#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "soak.h"

/* What a heap and the threads' stacks may still gain after the warm-up. */
enum { SLACK_MAPPINGS = 2, SLACK_VIRTUAL_KIB = 1024, SLACK_RESIDENT_KIB = 256 };

static const char *path_of(pid_t process, const char *name)
{
    static char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    return path;
}

static FILE *open_file(pid_t process, const char *name)
{
    FILE *file = fopen(path_of(process, name), "r");
    CHECK(file != NULL);
    return file;
}

struct usage usage_of(pid_t process)
{
    struct usage usage = {0};
    char line[512];
    DIR *descriptors = opendir(path_of(process, "fd"));
    CHECK(descriptors != NULL);
    for (struct dirent *entry; (entry = readdir(descriptors));)
        usage.descriptors += entry->d_name[0] != '.';
    closedir(descriptors);
    FILE *file = open_file(process, "maps");
    while (fgets(line, sizeof line, file))
        usage.mappings++;
    fclose(file);
    for (file = open_file(process, "status"); fgets(line, sizeof line, file);) {
        sscanf(line, "VmSize: %ld", &usage.virtual_kib);
        sscanf(line, "RssAnon: %ld", &usage.resident_kib);
    }
    fclose(file);
    CHECK_GT(usage.resident_kib, 0);
    return usage;
}

void check_flat(const char *name, struct usage early, struct usage late)
{
    printf("%s: descriptors %ld -> %ld, mappings %ld -> %ld, virtual %ld -> %ld KiB, "
           "resident %ld -> %ld KiB\n",
           name, early.descriptors, late.descriptors, early.mappings, late.mappings,
           early.virtual_kib, late.virtual_kib, early.resident_kib, late.resident_kib);
    CHECK_LE(late.descriptors, early.descriptors);
    CHECK_LE(late.mappings, early.mappings + SLACK_MAPPINGS);
    CHECK_LE(late.virtual_kib, early.virtual_kib + SLACK_VIRTUAL_KIB);
    CHECK_LE(late.resident_kib, early.resident_kib + SLACK_RESIDENT_KIB);
}

int64_t processor_us(pid_t process)
{
    char line[1024];
    long ticks[4];
    FILE *file = open_file(process, "stat");
    CHECK(fgets(line, sizeof line, file));
    fclose(file);
    CHECK_EQ(sscanf(strrchr(line, ')'), ") %*c %*d %*d %*d %*d %*d %*u %*u %*u %*u %*u %ld %ld %ld %ld",
                    ticks, ticks + 1, ticks + 2, ticks + 3),
             4);
    return (ticks[0] + ticks[1] + ticks[2] + ticks[3]) * 1000000 / sysconf(_SC_CLK_TCK);
}

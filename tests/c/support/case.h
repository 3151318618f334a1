/* Self-registering cases, and the main function that lists and runs them.
 *
 *   SUITE                    run every case that --list prints
 *   SUITE CASE...            run these; exit 0 if all pass
 *   SUITE --list             print the cases, bar those tagged "on-request"
 *   SUITE --list TAG         print the cases that carry TAG
 *   SUITE --role NAME ARG... run a role in this very process
 *
 * Each case runs in a forked child with a process group of its own. It fails if it has not
 * ended after TEST_HANG_SECONDS (default 30). */
#pragma once

/* `tags` is a string of words separated by spaces. */
#define TAGGED_CASE(name, tags)                                    \
    static void case_##name(void);                                 \
    __attribute__((constructor)) static void register_##name(void) \
    {                                                              \
        case_register(#name, tags, case_##name);                   \
    }                                                              \
    static void case_##name(void)

#define CASE(name) TAGGED_CASE(name, "")

/* A program that cases start by exec, or a user by hand. `arguments` ends with NULL. */
#define ROLE(name)                                                        \
    static void role_##name(char **arguments);                            \
    __attribute__((constructor)) static void register_role_##name(void)   \
    {                                                                     \
        role_register(#name, role_##name);                                \
    }                                                                     \
    static void role_##name(__attribute__((unused)) char **arguments)

void case_register(const char *name, const char *tags, void (*run)(void));
void role_register(const char *name, void (*run)(char **arguments));

/* The name of the running case or role. */
const char *case_name(void);

/* The number in an environment variable, or `fallback` if it is unset. */
unsigned long long setting_number(const char *name, unsigned long long fallback);

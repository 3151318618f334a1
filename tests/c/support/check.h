/* Assertions. A failure prints its place, the values and errno, and ends the process with 1. */
#pragma once

#include <errno.h>

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

#define CHECK_COMPARE(left, relation, right)                                                \
    ({                                                                                      \
        long long left_ = (left), right_ = (right);                                         \
        if (!(left_ relation right_))                                                       \
            FAIL("expected %s %s %s, got %lld and %lld", #left, #relation, #right, left_,   \
                 right_);                                                                   \
    })

#define CHECK_EQ(left, right) CHECK_COMPARE(left, ==, right)
#define CHECK_NE(left, right) CHECK_COMPARE(left, !=, right)
#define CHECK_LT(left, right) CHECK_COMPARE(left, <, right)
#define CHECK_LE(left, right) CHECK_COMPARE(left, <=, right)
#define CHECK_GT(left, right) CHECK_COMPARE(left, >, right)
#define CHECK_GE(left, right) CHECK_COMPARE(left, >=, right)

/* The call must not return a negative number. Evaluates to its result. */
#define CHECK_OK(call)                                             \
    ({                                                             \
        __auto_type result_ = (call);                              \
        if (result_ < 0)                                           \
            FAIL("%s returned %lld", #call, (long long)result_);   \
        result_;                                                   \
    })

/* The call must return -1 and set errno to `expected`. */
#define CHECK_ERRNO(call, expected)                                                   \
    ({                                                                                \
        errno = 0;                                                                    \
        long long result_ = (call);                                                   \
        if (result_ != -1 || errno != (expected))                                     \
            FAIL("expected %s from %s, which returned %lld", #expected, #call, result_); \
    })

__attribute__((noreturn, format(printf, 3, 4))) void check_fail(const char *file, int line,
                                                                const char *format, ...);

/* Runs after a failure's message, to print context. */
extern void (*check_failure_hook)(void);

/* The socket calls under test: the r* calls with -DUSE_RSOCKET, libc's otherwise.
 * epoll has no r* form, so both builds use libc's. */
#pragma once

#include <poll.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef USE_RSOCKET
#include <rsrs.h>
#define API(call) r##call
#else
#define API(call) call
#endif

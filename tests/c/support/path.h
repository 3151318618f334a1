/* The path of a connection. TEST_PATH (tcp, shm or rdma; default tcp) names the expected one. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum path { PATH_TCP, PATH_SHM, PATH_RDMA };

/* The layout of struct rsrs_socket_info. Suites also run where the library is absent. */
struct path_info {
    uint32_t path;
    char reason[28];
    uint64_t tcp_sent, tcp_received, shm_sent, shm_received, rdma_sent, rdma_received;
    uint64_t sleeps, gate_wakeups;
};

enum path path_expected(void);
bool path_library_loaded(void);

/* The two ways to RDMA: direct rsockets, and connections that began on TCP. */
bool path_is_direct(void);
bool path_is_promoted_rdma(void);

/* All zeros without the library, or for a descriptor that it does not follow. */
struct path_info path_info(int fd);

/* Bytes that shared memory and RDMA have carried for this end. */
uint64_t path_fast_sent(int fd);
uint64_t path_fast_received(int fd);

/* The expected path is in force. */
#define CHECK_PATH(fd) path_check(fd, __FILE__, __LINE__)

/* The expected path, unless it is TCP, has carried at least this many bytes for this end. */
#define CHECK_CARRIED(fd, sent, received) path_check_carried(fd, sent, received, __FILE__, __LINE__)

/* The same for `length` bytes each way, where the peer has since closed, shut down or handed over.
 * The writer recalls unread bytes then, so only earlier ones are sure to have been read there. */
#define CHECK_CARRIED_UNTIL_RECALL(fd, length) \
    CHECK_CARRIED(fd, length, path_is_direct() ? length : 1)

void path_check(int fd, const char *file, int line);
void path_check_carried(int fd, uint64_t sent, uint64_t received, const char *file, int line);

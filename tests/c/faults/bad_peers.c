/* Mock peers that misuse the rendezvous and the shared memory. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

#define LANE_CASE(name) TAGGED_CASE(name, "on-request lane")

/* The layout of a lane. */
enum { VERSION = 5, LINE = 128, LINES = 1 + 2 * 3, SEGMENT = (4 + 2 * 512 + 128) * 1024, ATTACHED = 1 };
enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL, STRANGER = 54321, MOST_FILES = 200 };

static struct address rendezvous_name(int fd, int version)
{
    struct sockaddr_in ends[2];
    CHECK_OK(getsockname(fd, (struct sockaddr *)&ends[0], &(socklen_t){sizeof *ends}));
    CHECK_OK(getpeername(fd, (struct sockaddr *)&ends[1], &(socklen_t){sizeof *ends}));
    int ports[] = {ntohs(ends[0].sin_port), ntohs(ends[1].sin_port)}, low = ports[1] < ports[0];
    const char *host = inet_ntoa(ends[0].sin_addr);
    struct address name = {.storage.ss_family = AF_UNIX};
    char *path = ((struct sockaddr_un *)&name.storage)->sun_path;
    name.length = offsetof(struct sockaddr_un, sun_path) + 1 +
                  sprintf(path + 1, "rsrs%d %s:%d %s:%d", version, host, ports[low], host, ports[!low]);
    return name;
}

static int unix_socket(void)
{
    return CHECK_OK(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0));
}

static int hold_name(int fd, int version, uid_t user)
{
    struct address name = rendezvous_name(fd, version);
    int holder = unix_socket();
    uid_t self = geteuid();
    CHECK_OK(bind(holder, SOCKADDR(&name), name.length));
    CHECK_OK(seteuid(user));
    CHECK_OK(listen(holder, SOMAXCONN));
    CHECK_OK(seteuid(self));
    return holder;
}

/* -1 if nobody listens, or the backlog is full. */
static int dial(int fd, uid_t user)
{
    struct address name = rendezvous_name(fd, VERSION);
    int caller = unix_socket();
    uid_t self = geteuid();
    CHECK_OK(seteuid(user));
    int result = connect(caller, SOCKADDR(&name), name.length);
    CHECK_OK(seteuid(self));
    if (result < 0)
        CHECK_OK(close(caller));
    return result < 0 ? -1 : caller;
}

static int memory_file(off_t size, int seals)
{
    int file = CHECK_OK(memfd_create("mock", MFD_ALLOW_SEALING));
    CHECK_OK(ftruncate(file, size));
    CHECK_OK(fcntl(file, F_ADD_SEALS, seals));
    return file;
}

static void offer(int caller, char version, int file, size_t copies)
{
    char hello[] = {'r', 's', 'r', 's', version};
    _Alignas(struct cmsghdr) char space[CMSG_SPACE(MOST_FILES * sizeof file)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){hello, sizeof hello}, .msg_iovlen = 1};
    if (copies > 0) {
        message.msg_control = space;
        message.msg_controllen = CMSG_SPACE(copies * sizeof file);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        *rights = (struct cmsghdr){CMSG_LEN(copies * sizeof file), SOL_SOCKET, SCM_RIGHTS};
        for (size_t i = 0; i < copies; i++)
            memcpy(CMSG_DATA(rights) + i * sizeof file, &file, sizeof file);
    }
    CHECK_EQ(sendmsg(caller, &message, 0), sizeof hello);
}

static bool is_attached(int file)
{
    uint32_t word = 0;
    return pread(file, &word, sizeof word, 0) == sizeof word && word == ATTACHED;
}

static void chatter_until(struct pair *pair, const char *reason)
{
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        end_send(&pair->client, PING);
        end_receive(&pair->server, PING);
        if (strcmp(path_info(pair->client.fd).reason, reason) == 0)
            break;
    }
    CHECK_REASON(pair->client.fd, reason);
}

/* Makes an offer to a client that waits at the rendezvous. Returns whether it attached. */
static bool takes_offer(uid_t user, char version, int file, size_t copies, const char *reason)
{
    int before = open_descriptors();
    struct pair pair = pair_with_plain_server();
    chatter_until(&pair, "no-peer-library");
    int caller = CHECK_OK(dial(pair.client.fd, user));
    offer(caller, version, file, copies);
    chatter_until(&pair, reason);
    chatter(&pair, BUSY_ROUNDS);
    CHECK_EQ(path_fast_sent(pair.client.fd), 0);
    pair_close(&pair);
    CHECK_OK(close(caller));
    CHECK_EQ(open_descriptors(), before);
    return is_attached(file);
}

/* Shows that the mock speaks the protocol. It never opens its end, so TCP stays in use. */
LANE_CASE(sound_offer_is_taken)
{
    CHECK(takes_offer(geteuid(), VERSION, memory_file(SEGMENT, SEALS), 1, "peer-on-tcp"));
}

LANE_CASE(unsound_memory_is_refused)
{
    int files[] = {
        memory_file(SEGMENT, 0),
        memory_file(SEGMENT, SEALS & ~F_SEAL_SHRINK),
        memory_file(SEGMENT, SEALS | F_SEAL_WRITE),
        memory_file(0, SEALS),
        memory_file(SEGMENT - 1, SEALS),
        memory_file(1LL << 46, SEALS),
        CHECK_OK(open("/dev/zero", O_RDWR)),
        CHECK_OK(open("/", O_PATH)),
        unix_socket(),
    };
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        CHECK(!takes_offer(geteuid(), VERSION, files[i], 1, "untrusted-peer"));
    CHECK(!takes_offer(geteuid(), VERSION, files[0], 0, "untrusted-peer"));
    CHECK(!takes_offer(geteuid(), VERSION, memory_file(SEGMENT, SEALS), MOST_FILES, "untrusted-peer"));
}

LANE_CASE(another_layout_version_is_never_met)
{
    CHECK(!takes_offer(geteuid(), VERSION + 1, memory_file(SEGMENT, SEALS), 1, "untrusted-peer"));
    struct pair pair = pair_with_plain_server();
    int holder = hold_name(pair.client.fd, VERSION + 1, geteuid());
    chatter(&pair, BUSY_ROUNDS);
    CHECK_REASON(pair.client.fd, "no-peer-library");
    CHECK_ERRNO(accept(holder, NULL, NULL), EAGAIN);
}

ROOT_CASE(another_user_who_dials_is_ignored)
{
    CHECK(!takes_offer(STRANGER, VERSION, memory_file(SEGMENT, SEALS), 1, "untrusted-peer"));
}

/* Its last close waits for an hour: the peer, which stays open, never reads. */
static int lingering_socket(void)
{
    static char bytes[1 << 16];
    int fd = pair_with_plain_server().client.fd;
    while (send(fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ;
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 3600}, sizeof(struct linger)));
    return fd;
}

enum moment { FIRST_MESSAGE, BEHIND_AN_EMPTY_MESSAGE, BEHIND_A_SOUND_OFFER, BEFORE_THE_CLOSE };

static void leave_lingering_sockets(uid_t user)
{
    for (enum moment moment = FIRST_MESSAGE; moment <= BEFORE_THE_CLOSE; moment++) {
        struct pair pair = pair_with_plain_server();
        int file = lingering_socket();
        chatter_until(&pair, "no-peer-library");
        int caller = CHECK_OK(dial(pair.client.fd, user));
        if (moment == BEHIND_AN_EMPTY_MESSAGE)
            CHECK_OK(send(caller, "", 0, 0));
        if (moment == BEHIND_A_SOUND_OFFER)
            offer(caller, VERSION, memory_file(SEGMENT, SEALS), 1);
        offer(caller, VERSION, file, 1);
        CHECK_OK(close(file));
        if (moment != BEFORE_THE_CLOSE)
            chatter(&pair, BUSY_ROUNDS);
        pair_close(&pair);
        CHECK_ERRNO(waitpid(-1, NULL, __WALL | WNOHANG), ECHILD);
    }
}

LANE_CASE(descriptor_that_is_slow_to_close_holds_nobody_up)
{
    leave_lingering_sockets(geteuid());
}

ROOT_CASE(another_users_descriptor_that_is_slow_to_close_holds_nobody_up)
{
    leave_lingering_sockets(STRANGER);
}

/* A file system of one file, which answers only the first close. */
static void serve_fuse(int device)
{
    static char request[1 << 17];
    for (int closes = 0; read(device, request, sizeof request) > 0;) {
        struct fuse_in_header asked;
        memcpy(&asked, request, sizeof asked);
        struct {
            struct fuse_out_header header;
            struct fuse_init_out body;
        } answer = {.header = {.len = sizeof answer.header, .unique = asked.unique}};
        if (asked.opcode == FUSE_INIT) {
            answer.body = (struct fuse_init_out){.major = FUSE_KERNEL_VERSION, .minor = 31, .max_write = 4096};
            answer.header.len = sizeof answer;
        } else if (asked.opcode == FUSE_OPEN) {
            answer.header.len += sizeof(struct fuse_open_out);
        } else if (asked.opcode != FUSE_FLUSH) {
            answer.header.error = -ENOSYS;
        } else if (closes++ != 0) {
            continue;
        }
        CHECK_OK(write(device, &answer, answer.header.len));
    }
    _exit(0);
}

ROOT_CASE(file_of_a_silent_fuse_server_holds_nobody_up)
{
    CHECK_OK(unshare(CLONE_NEWNS));
    CHECK_OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    CHECK_OK(mount("none", "/tmp", "tmpfs", 0, NULL));
    CHECK_OK(close(CHECK_OK(creat("/tmp/file", 0600))));
    int device = CHECK_OK(open("/dev/fuse", O_RDWR));
    char options[80];
    sprintf(options, "fd=%d,rootmode=100600,user_id=0,group_id=0", device);
    CHECK_OK(mount("mock", "/tmp/file", "fuse", 0, options));
    pid_t server = CHECK_OK(fork());
    if (server == 0) {
        /* Its end frees whoever waits, also when the case has hung. */
        alarm(100);
        serve_fuse(device);
    }
    CHECK_OK(close(device));

    struct pair pair = pair_with_plain_server();
    chatter_until(&pair, "no-peer-library");
    int caller = CHECK_OK(dial(pair.client.fd, geteuid())), file = CHECK_OK(open("/tmp/file", O_RDONLY));
    offer(caller, VERSION, file, 1);
    CHECK_OK(close(file));
    chatter_until(&pair, "untrusted-peer");
    pair_close(&pair);
    CHECK_EQ(waitpid(server, NULL, WNOHANG), 0);
    CHECK_OK(kill(server, SIGKILL));
}

ROOT_CASE(another_user_who_holds_the_name_gets_nothing)
{
    struct pair pair = pair_connect();
    int holder = hold_name(pair.client.fd, VERSION, STRANGER), calls = 0;
    chatter(&pair, BUSY_ROUNDS);
    CHECK_REASON(pair.client.fd, "untrusted-peer");
    CHECK_REASON(pair.server.fd, "untrusted-peer");
    for (int caller; (caller = accept(holder, NULL, NULL)) >= 0; calls++)
        CHECK_EQ(read(caller, &(char){0}, 1), 0);
    CHECK_GT(calls, 0);
    CHECK_OK(close(holder));
    pair_warm_up(&pair);
}

static void flood(uid_t user)
{
    struct pair pair = pair_with_plain_server();
    int before = open_descriptors(), calls = 0, silent[8];
    memset(silent, -1, sizeof silent);
    for (int round = 0; round < 5000; round++) {
        for (int caller; (caller = dial(pair.client.fd, user)) >= 0; calls++) {
            close(silent[calls % 8]);
            silent[calls % 8] = caller;
        }
        chatter(&pair, 1);
        if (round % 100 == 0)
            CHECK_LE(open_descriptors(), before + 8 + 2);
    }
    CHECK_GT(calls, 8);
    pair_fast();
}

LANE_CASE(flood_of_silent_callers)
{
    flood(geteuid());
}

ROOT_CASE(flood_of_calls_by_another_user)
{
    flood(STRANGER);
}

LANE_CASE(flood_of_busy_plain_peers_takes_few_descriptors)
{
    enum { CONNECTIONS = 200, MOST_LISTENERS = 64 };
    CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    int before = open_descriptors();
    for (int i = 0; i < CONNECTIONS; i++) {
        struct pair pair = pair_with_plain_server();
        chatter(&pair, 80);
    }
    CHECK_EQ(open_descriptors(), before + 2 * CONNECTIONS + MOST_LISTENERS);
}

/* The case maps the lane a second time, so that it can still write there after a close. */
static char *map_segment(unsigned long known)
{
    void *start = (void *)strtoul(find_segment(known).range, NULL, 16);
    char *copy = mremap(start, 0, SEGMENT, MREMAP_MAYMOVE);
    CHECK(copy != MAP_FAILED);
    return copy;
}

LANE_CASE(a_lane_never_holds_another_connections_bytes)
{
    static char secret[4000], received[sizeof secret];
    memset(secret, 's', sizeof secret);
    for (int i = 0; i < 3; i++) {
        struct pair pair = pair_fast();
        char *segment = map_segment(0);
        CHECK(!memmem(segment, SEGMENT, secret, PING));
        CHECK_EQ(write(pair.client.fd, secret, sizeof secret), sizeof secret);
        CHECK_EQ(read(pair.server.fd, received, sizeof secret), sizeof secret);
        CHECK(memmem(segment, SEGMENT, secret, sizeof secret));
        pair_close(&pair);
        CHECK_OK(munmap(segment, SEGMENT));
    }
}

struct scribbler {
    char *segment;
    struct random random;
    atomic_bool stops;
};

/* Hits the lane's control fields, mostly with values close to the valid ones. */
static void scribble(struct scribbler *scribbler)
{
    struct random *random = &scribbler->random;
    size_t line = random_below(random, LINES);
    volatile uint32_t *word = (uint32_t *)(scribbler->segment + line * LINE) + random_below(random, 6);
    uint32_t values[] = {0, UINT32_MAX, random_next(random), *word + random_between(random, 0, 8) - 4,
                         *word ^ 1u << random_below(random, 32)};
    *word = values[random_below(random, sizeof values / sizeof *values)];
}

static void *keep_scribbling(void *argument)
{
    for (struct scribbler *scribbler = argument; !scribbler->stops;)
        scribble(scribbler);
    return NULL;
}

/* The bytes are the peer's to choose, but each call must return, with a result that TCP could give. */
static void call_at_random(struct random *random, int fd, int set)
{
    static char bytes[100000];
    size_t length = random_between(random, 1, random_one_in(random, 8) ? sizeof bytes : 200);
    ssize_t result = 0;
    switch (random_below(random, 8)) {
    case 0: CHECK_OK(poll(&(struct pollfd){fd, POLLIN | POLLOUT, 0}, 1, 0)); break;
    case 1: CHECK_OK(epoll_wait(set, (struct epoll_event[2]){0}, 2, random_one_in(random, 50))); break;
    case 2: CHECK_OK(ioctl(fd, FIONREAD, &(int){0})); break;
    case 3: result = recv(fd, bytes, length, MSG_DONTWAIT | MSG_PEEK); break;
    case 4 ... 5: result = recv(fd, bytes, length, MSG_DONTWAIT); break;
    default: result = send(fd, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
    CHECK_LE(result, length);
    CHECK(result >= 0 || errno == EAGAIN || errno == ECONNRESET || errno == EPIPE || errno == ENOTCONN);
}

LANE_CASE(scribbling_harms_only_its_own_connection)
{
    struct pair good = pair_fast();
    unsigned long good_inode = find_segment(0).inode;
    unsigned trials = setting_number("TEST_SCRIBBLES", 150), caught = 0;
    for (unsigned seed = 0; seed < trials; seed++) {
        struct pair bad = pair_fast();
        struct scribbler scribbler = {map_segment(good_inode), random_seeded(seed), false};
        struct random random = random_seeded(~seed);
        int fds[] = {bad.client.fd, bad.server.fd}, set = CHECK_OK(epoll_create1(0));
        for (int i = 0; i < 2; i++)
            CHECK_OK(epoll_ctl(set, EPOLL_CTL_ADD, fds[i],
                               &(struct epoll_event){.events = EPOLLIN | (i ? EPOLLET : 0)}));
        bool is_concurrent = seed % 4 == 0;
        pthread_t thread;
        if (is_concurrent)
            CHECK_EQ(pthread_create(&thread, NULL, keep_scribbling, &scribbler), 0);
        for (int call = 0; call < 300; call++) {
            call_at_random(&random, fds[random_below(&random, 2)], set);
            if (!is_concurrent)
                scribble(&scribbler);
            chatter(&good, 1);
        }
        scribbler.stops = true;
        if (is_concurrent)
            CHECK_EQ(pthread_join(thread, NULL), 0);
        for (int i = 0; i < 2; i++)
            caught += strcmp(path_info(fds[i]).reason, "corrupt-ring") == 0;
        pair_close(&bad);
        CHECK_OK(close(set));
        CHECK_OK(munmap(scribbler.segment, SEGMENT));
    }
    CHECK_GT(caught, 0);
    pair_warm_up(&good);
}

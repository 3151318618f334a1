/* How each call is made to block and to succeed, and what must hold afterwards. */
#include "scene.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { QUIET_MS = 50, QUIET_TRIES = 100 };

void install_handler(int signal, void (*handler)(int), int flags)
{
    CHECK_OK(
        sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

struct sigaction action_of(int signal)
{
    struct sigaction action;
    CHECK_OK(sigaction(signal, NULL, &action));
    return action;
}

static size_t send_all_that_fits(struct end *end, size_t piece)
{
    char bytes[32768];
    for (size_t total = 0;;) {
        stream_fill(&end->out, bytes, piece);
        ssize_t sent = send(end->fd, bytes, piece, MSG_DONTWAIT);
        if (sent < 0) {
            CHECK_EQ(errno, EAGAIN);
            return total;
        }
        end->out.offset += sent;
        total += sent;
    }
}

static void set_send_buffer(int fd, int size)
{
    CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size));
}

/* Late acknowledgements make room again, so one EAGAIN is not yet a full socket. The kernel's
 * buffer is shrunk to far below what it holds; RDMA's completions are waited for. */
static void fill(struct end *end)
{
    int settle_ms = path_expected() == PATH_RDMA ? 250 : 0;
    set_send_buffer(end->fd, 200000);
    send_all_that_fits(end, 32768);
    set_send_buffer(end->fd, 16384);
    do {
        CHECK_OK(poll(&(struct pollfd){end->fd, POLLOUT, 0}, 1, settle_ms));
    } while (send_all_that_fits(end, 32768) + send_all_that_fits(end, 1) > 0);
}

static void listen_deafly(struct address *address)
{
    CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    int listener = test_socket(0);
    CHECK_OK(bind(listener, SOCKADDR(address), address->length));
    CHECK_OK(listen(listener, 0));
    CHECK_OK(getsockname(listener, SOCKADDR(address), &address->length));
    /* A socket that bypasses the library connects over TCP, and one such fills the accept queue. */
    int filler = CHECK_OK(syscall(SYS_socket, address->storage.ss_family, SOCK_STREAM, 0));
    CHECK_OK(syscall(SYS_connect, filler, SOCKADDR(address), address->length));
    CHECK_EQ(poll(&(struct pollfd){listener, POLLIN, 0}, 1, -1), 1);
    raise(SIGSTOP);
    for (;;)
        CHECK_OK(accept(listener, NULL, NULL));
}

/* The kernel drops a SYN for a full queue, and a stopped process answers no RDMA request. */
static void start_deaf_listener(struct scene *scene)
{
    struct address *address = shared_memory(sizeof *address);
    *address = test_address();
    scene->deaf_listener = CHECK_OK(fork());
    if (scene->deaf_listener == 0)
        listen_deafly(address);
    int status;
    CHECK_OK(waitpid(scene->deaf_listener, &status, WUNTRACED));
    CHECK(WIFSTOPPED(status));
    scene->caller.address = *address;
}

void scene_open(struct scene *scene, enum call call)
{
    *scene = (struct scene){.caller.call = call};
    struct caller *caller = &scene->caller;
    if (call == CONNECT)
        start_deaf_listener(scene);
    scene->pair = pair_fast();
    scene->other = pair_fast();
    caller->end = &scene->pair.server;
    caller->fd = caller->end->fd;
    if (call == SEND)
        fill(caller->end);
    if (call == ACCEPT)
        caller->fd = listener_open(&caller->address);
    if (call == CONNECT)
        caller->fd = test_socket(0);
    if (call == EPOLL_WAIT) {
        caller->epoll = CHECK_OK(epoll_create1(0));
        CHECK_OK(epoll_ctl(caller->epoll, EPOLL_CTL_ADD, caller->fd,
                           &(struct epoll_event){.events = EPOLLIN}));
    }
    scene->bystander = (struct caller){.call = POLL, .fd = scene->other.server.fd};
    caller_start(&scene->bystander);
}

static void release(struct scene *scene)
{
    struct pair *pair = &scene->pair;
    switch (scene->caller.call) {
    case SEND:
        end_receive(&pair->client, pair->server.out.offset - pair->client.in.offset);
        break;
    case ACCEPT:
        scene->visitor = connect_to(&scene->caller.address);
        break;
    case CONNECT:
        CHECK_OK(kill(scene->deaf_listener, SIGCONT));
        break;
    default:
        end_send(&pair->client, 1);
    }
}

void scene_complete(struct scene *scene)
{
    struct caller *caller = &scene->caller;
    release(scene);
    caller_join(caller, RETURNED);
    errno = caller->error;
    if (caller->call != ACCEPT) {
        CHECK_EQ(caller->result, caller->call == CONNECT ? 0 : 1);
        return;
    }
    struct pair accepted = pair_of(scene->visitor, CHECK_OK(caller->result));
    pair_warm_up(&accepted);
    pair_close(&accepted);
}

void check_still_fast(struct pair *pair)
{
    CHECK_PATH(pair->client.fd);
    CHECK_PATH(pair->server.fd);
    pair_warm_up(pair);
}

/* An interrupted connect goes on in the background, so a second connect waits for it as well. */
void scene_resume(struct scene *scene)
{
    caller_start(&scene->caller);
    scene_complete(scene);
    check_still_fast(&scene->pair);
    scene_close(scene);
}

static long switches(int who)
{
    struct rusage usage;
    CHECK_OK(getrusage(who, &usage));
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

static long switches_of_other_threads(void)
{
    return switches(RUSAGE_SELF) - switches(RUSAGE_THREAD);
}

/* Late completions of earlier traffic may still wake a sleeper. After those, nothing may. */
static void check_idle(struct caller *sleeper)
{
    for (int tries = 0; tries < QUIET_TRIES; tries++) {
        bool spinning = caller_await_blocked(sleeper);
        long before = switches_of_other_threads();
        usleep(QUIET_MS * 1000);
        if (!spinning && switches_of_other_threads() == before)
            return;
    }
    FAIL("an idle wait keeps waking");
}

void scene_close(struct scene *scene)
{
    check_idle(&scene->bystander);
    for (int wakes = 0; wakes < 2; wakes++) {
        if (wakes > 0)
            caller_start(&scene->bystander);
        end_send(&scene->other.client, 1);
        caller_join(&scene->bystander, RETURNED);
        CHECK_EQ(scene->bystander.events, POLLIN);
        end_receive(&scene->other.server, 1);
    }
    check_still_fast(&scene->other);
    if (scene->deaf_listener == 0)
        return;
    CHECK_OK(kill(scene->deaf_listener, SIGKILL));
    await_killed(scene->deaf_listener, SIGKILL);
}

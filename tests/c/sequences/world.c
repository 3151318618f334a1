#include "world.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* A fresh port now and then keeps TIME_WAIT from using up the address pairs. */
enum { CONNECTIONS_PER_LISTENER = 1000 };

#define AS_FUNCTION(name, weight, sizing) do_##name,
static void (*const perform[])(const struct step *) = {ACTIONS(AS_FUNCTION)};

struct world *world;

int world_fd(const struct step *step)
{
    const int *fds = world->holders[step->end].fds;
    return fds[step->slot] >= 0 ? fds[step->slot] : fds[0];
}

void world_set_nonblocking(unsigned end, bool nonblocking)
{
    struct holder *holder = &world->holders[end];
    if (holder->nonblocking != nonblocking)
        CHECK_OK(ioctl(holder->fds[0], FIONBIO, &(int){nonblocking}));
    holder->nonblocking = nonblocking;
}

struct stream world_outbound(unsigned end)
{
    return (struct stream){world->key + !end, world->model.sides[!end].in.sent};
}

struct stream world_inbound(unsigned end)
{
    return (struct stream){world->key + end, world->model.sides[end].in.received};
}

static struct holder holder_of(int fd)
{
    /* Nagle's algorithm would only add waits of 40 ms. */
    CHECK_OK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    struct holder holder = {.fds = {fd}, .epoll = CHECK_OK(epoll_create1(0))};
    for (int slot = 1; slot < SLOTS; slot++)
        holder.fds[slot] = -1;
    return holder;
}

static void connect_ends(void)
{
    static struct address address;
    static int listener, connections;
    if (connections++ % CONNECTIONS_PER_LISTENER == 0) {
        if (connections > 1)
            CHECK_OK(close(listener));
        listener = listener_open(&address);
    }
    world->holders[0] = holder_of(connect_to(&address));
    world->holders[1] = holder_of(CHECK_OK(accept(listener, NULL, NULL)));
}

void world_run_steps(size_t count)
{
    alarm(world->hang_seconds);
    for (; count > 0 && world->next_step < world->sequence->length; count--) {
        const struct step *step = &world->sequence->steps[world->next_step++];
        if (world->model.sides[step->end].closed)
            continue;
        perform[step->action](step);
        world->totals.steps++;
    }
}

static void finish_end(unsigned end)
{
    if (world->must_be_fast)
        CHECK_PATH(world->holders[end].fds[0]);
    do_drain(&(struct step){.end = end});
    do_recv(&(struct step){.end = end, .size = 1, .wait = true});
}

void world_finish(void)
{
    world->next_step = world->sequence->length + 1;
    do_end_sleeper(&(struct step){.wait = true});
    for (unsigned end = 0; end < 2; end++)
        if (!world->model.sides[end].closed)
            finish_end(end);
    for (unsigned end = 0; end < 2; end++) {
        if (!world->model.sides[end].closed) {
            /* A reset leaves no TIME_WAIT behind. */
            struct linger reset = {.l_onoff = 1};
            int fd = world->holders[end].fds[0];
            CHECK_OK(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset));
            do_close(&(struct step){.end = end});
        }
    }
}

void world_run(const struct sequence *sequence)
{
    *world = (struct world){
        .sequence = sequence,
        .key = world->key + 2,
        .hang_seconds = world->hang_seconds,
        .totals = world->totals,
    };
    alarm(world->hang_seconds);
    connect_ends();
    int epolls[] = {world->holders[0].epoll, world->holders[1].epoll};
    world_run_steps(sequence->length);
    world_finish();
    CHECK_OK(close(epolls[0]));
    CHECK_OK(close(epolls[1]));
    world->totals.sequences++;
    world->totals.fast_sequences += world->was_fast;
}

/* The steps that the library is not told of, and the death of a process. */
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "world.h"

/* A writer that has gone without a recall leaves its last bytes to readers in the library. */
static bool may_read_unseen(const struct step *step)
{
    return !world->model.sides[!step->end].has_vanished;
}

/* It may have to wait for a timed recall, so without waiting it may find less than has arrived. */
void do_unseen_read(const struct step *step)
{
    static char bytes[MAX_SIZE];
    if (!may_read_unseen(step) || step->size == 0)
        return;
    /* A connection that has no lane yet stays on TCP once the library notices. */
    world->handed_over |= path_info(world_fd(step)).path != PATH_SHM;
    bool blocking = step->wait && model_receive_returns(&world->model, step->end);
    world_set_nonblocking(step->end, !blocking);
    struct stream stream = world_inbound(step->end);
    ssize_t result = unseen_read(world_fd(step), bytes, step->size);
    if (result > 0)
        stream_compare(&stream, bytes, result);
    model_saw_unseen_receive(&world->model, step->end, step->size, blocking, result);
}

void do_unseen_poll(const struct step *step)
{
    if (may_read_unseen(step) && model_receive_returns(&world->model, step->end))
        CHECK(unseen_poll(world_fd(step), POLLIN, -1) & POLLIN);
}

/* Closes a duplicate, or with `wait` the whole end. A file takes each number. */
void do_unseen_close(const struct step *step)
{
    if (world->in_short_lived_child)
        return;
    int *fds = world->holders[step->end].fds;
    for (int slot = !step->wait; slot < SLOTS; slot++) {
        if (fds[slot] < 0)
            continue;
        int file = CHECK_OK(memfd_create("file", 0));
        unseen_close(fds[slot]);
        CHECK_EQ(fcntl(file, F_DUPFD, fds[slot]), fds[slot]);
        CHECK_EQ(read(fds[slot], &(char){0}, 1), 0);
        CHECK_EQ(write(fds[slot], "private", 7), 7);
        CHECK_EQ(lseek(file, 0, SEEK_END), 7);
        CHECK(close(file) == 0 && close(fds[slot]) == 0);
        fds[slot] = -1;
    }
    if (step->wait) {
        model_vanish(&world->model, step->end);
        world->must_be_fast = false;
    }
}

static void pass_turn(int channel)
{
    CHECK_EQ(write(channel, "", 1), 1);
    CHECK_EQ(read(channel, &(char){0}, 1), 1);
}

static void play_turn(const struct step *step, unsigned end, bool is_last)
{
    do_drain(&(struct step){.end = end});
    do_send(&(struct step){.end = end, .size = is_last ? step->size : 3});
}

/* A child takes the end over and plays a few rounds. It is killed after its last send, and after
 * the other end's if the slot is zero. */
void do_kill(const struct step *step)
{
    enum { ROUNDS = 4 };
    unsigned end = step->end;
    if (world->in_short_lived_child || world->model.sides[!end].closed)
        return;
    world->must_be_fast = false;
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channels));
    pid_t child = CHECK_OK(fork());
    world_close_descriptors(child == 0 ? !end : end);
    if (child == 0) {
        CHECK_OK(close(channels[0]));
        CHECK_EQ(read(channels[1], &(char){0}, 1), 1);
        for (int round = 0;; round++) {
            play_turn(step, end, round == ROUNDS - 1);
            pass_turn(channels[1]);
        }
    }
    CHECK_OK(close(channels[1]));
    for (int round = 0; round < ROUNDS - 1; round++) {
        pass_turn(channels[0]);
        play_turn(step, !end, false);
    }
    pass_turn(channels[0]);
    if (step->slot == 0)
        do_send(&(struct step){.end = !end, .size = 1 + step->pieces});
    CHECK_OK(kill(child, SIGKILL));
    await_killed(child, SIGKILL);
    CHECK_OK(close(channels[0]));
    model_vanish(&world->model, end);
}

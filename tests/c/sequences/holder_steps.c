/* The steps that change who holds the connection, or its path. */
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "world.h"

/* Neither a child nor its parent can change the descriptors that the other goes on with. */
static bool descriptors_are_fixed(void)
{
    return world->in_short_lived_child || world->sleeper.process != 0;
}

static int *spare_slot(const struct step *step)
{
    return &world->holders[step->end].fds[step->slot ?: 1];
}

static void replace(int *slot, int fd)
{
    if (*slot >= 0)
        CHECK_OK(close(*slot));
    *slot = fd;
}

void do_dup(const struct step *step)
{
    if (descriptors_are_fixed())
        return;
    int *slot = spare_slot(step), first = world->holders[step->end].fds[0];
    if (*slot >= 0)
        CHECK_EQ(dup2(first, *slot), *slot);
    else
        *slot = CHECK_OK(step->wait ? dup(first) : fcntl(first, F_DUPFD_CLOEXEC, 100));
}

void do_close_dup(const struct step *step)
{
    if (!descriptors_are_fixed())
        replace(spare_slot(step), -1);
}

void do_shutdown(const struct step *step)
{
    int result = shutdown(world_fd(step), SHUT_WR);
    model_saw_shutdown(&world->model, step->end, result < 0 ? -errno : result);
}

void world_close_descriptors(unsigned end)
{
    struct holder holder = world->holders[end];
    for (int slot = 0; slot < SLOTS; slot++)
        replace(&holder.fds[slot], -1);
}

void do_close(const struct step *step)
{
    if (descriptors_are_fixed())
        return;
    world_close_descriptors(step->end);
    model_close(&world->model, step->end);
    world->must_be_fast = false;
}

/* A child runs the next steps and exits, while its parent keeps everything open. */
void do_fork(const struct step *step)
{
    bool was_in_child = world->in_short_lived_child;
    world->in_short_lived_child = true;
    world->must_be_fast = false;
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        world_run_steps(step->size);
        exit(EXIT_SUCCESS);
    }
    await_success(child);
    world->in_short_lived_child = was_in_child;
}

/* The parent closes its descriptors, and a child runs the rest of the sequence. */
void do_move_to_child(const struct step *step)
{
    (void)step;
    if (descriptors_are_fixed())
        return;
    world->must_be_fast = false;
    int parent_done[2];
    CHECK_OK(pipe(parent_done));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        CHECK_OK(close(parent_done[1]));
        CHECK_EQ(read(parent_done[0], &(char){0}, 1), 1);
        world_run_steps(MAX_STEPS);
        world_finish();
        exit(EXIT_SUCCESS);
    }
    for (unsigned end = 0; end < 2; end++)
        if (!world->model.sides[end].closed)
            world_close_descriptors(end);
    CHECK_EQ(write(parent_done[1], "x", 1), 1);
    await_success(child);
    CHECK_OK(close(parent_done[0]));
    CHECK_OK(close(parent_done[1]));
}

/* Only a lane is fast beside another holder. */
static bool is_kept_off_rdma(void)
{
    return path_expected() == PATH_RDMA && world->sleeper.process != 0;
}

void do_sleeper(const struct step *step)
{
    (void)step;
    if (descriptors_are_fixed())
        return;
    /* The library would take the sleeper for a descendant of that program. */
    world->handed_over |= world->has_recent_subprocess;
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, channels));
    pid_t child = CHECK_OK(fork());
    int channel = channels[child == 0];
    CHECK_OK(close(channels[child != 0]));
    if (child == 0) {
        for (unsigned count; read(channel, &count, sizeof count) == sizeof count;) {
            world_run_steps(count);
            alarm(0);
            CHECK_EQ(write(channel, "x", 1), 1);
        }
        exit(EXIT_SUCCESS);
    }
    world->sleeper = (struct sleeper){.process = child, .channel = channel};
    world->must_be_fast &= !is_kept_off_rdma();
}

/* The sleeper runs the next steps, and sleeps again. */
void do_wake_sleeper(const struct step *step)
{
    if (world->in_short_lived_child || world->sleeper.process == 0)
        return;
    world->in_short_lived_child = world->sleeper.has_woken = true;
    world->must_be_fast = false;
    CHECK_EQ(write(world->sleeper.channel, &step->size, sizeof step->size), sizeof step->size);
    CHECK_EQ(read(world->sleeper.channel, &(char){0}, 1), 1);
    world->in_short_lived_child = false;
}

/* The sleeper exits, or without `wait` is killed. */
void do_end_sleeper(const struct step *step)
{
    struct sleeper sleeper = world->sleeper;
    if (world->in_short_lived_child || sleeper.process == 0)
        return;
    if (step->wait) {
        CHECK_OK(shutdown(sleeper.channel, SHUT_WR));
        await_success(sleeper.process);
    } else {
        CHECK_OK(kill(sleeper.process, SIGKILL));
        await_killed(sleeper.process, SIGKILL);
        /* It stays counted, and so a later child could not take the connection over. */
        world->handed_over = true;
    }
    CHECK_OK(close(sleeper.channel));
    world->sleeper = (struct sleeper){0};
}

/* A program inherits both ends, and exits without using them. */
void do_subprocess(const struct step *step)
{
    (void)step;
    /* The library cannot tell the program's descendants from the forked holders. */
    world->handed_over |= descriptors_are_fixed();
    world->must_be_fast = false;
    world->has_recent_subprocess = true;
    pid_t child;
    CHECK_EQ(posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ), 0);
    await_success(child);
}

static bool begin_hand_over(const struct step *step)
{
    if (descriptors_are_fixed())
        return false;
    model_hand_over(&world->model, step->end);
    world->handed_over = true;
    world->must_be_fast = false;
    return true;
}

void do_fdopen(const struct step *step)
{
    if (!begin_hand_over(step))
        return;
    FILE *stream = fdopen(CHECK_OK(dup(world_fd(step))), "r");
    CHECK(stream);
    CHECK_EQ(fclose(stream), 0);
}

void do_dup_to_stdin(const struct step *step)
{
    if (!begin_hand_over(step))
        return;
    int nothing = CHECK_OK(open("/dev/null", O_RDONLY));
    CHECK_OK(dup2(world_fd(step), STDIN_FILENO));
    replace(spare_slot(step), CHECK_OK(dup(STDIN_FILENO)));
    CHECK_OK(dup2(nothing, STDIN_FILENO));
    CHECK_OK(close(nothing));
}

void do_scm_rights(const struct step *step)
{
    if (!begin_hand_over(step))
        return;
    int channels[2], fd = world_fd(step);
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channels));
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr header = {.msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    CHECK_OK(sendmsg(channels[0], &header, 0));
    CHECK_OK(recvmsg(channels[1], &header, 0));
    CHECK_EQ(header.msg_controllen, sizeof control);
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    replace(spare_slot(step), fd);
    CHECK_OK(close(channels[0]));
    CHECK_OK(close(channels[1]));
}

static struct end drained_end(unsigned end)
{
    do_drain(&(struct step){.end = end});
    world_set_nonblocking(end, false);
    return (struct end){world->holders[end].fds[0], world_outbound(end), world_inbound(end)};
}

static void account_for_warm_up(unsigned end, const struct end *after)
{
    size_t count = after->out.offset - world_outbound(end).offset;
    model_saw_send(&world->model, end, count, count);
    model_saw_receive(&world->model, !end, count, 0, true, count);
}

/* Keeps the connection busy until it is on the fast path, and fails if it could be but is not. */
void do_promote(const struct step *step)
{
    (void)step;
    const struct side *sides = world->model.sides;
    if (world->in_short_lived_child || world->handed_over || world->sleeper.has_woken ||
        is_kept_off_rdma() || sides[0].in.finished || sides[1].in.finished)
        return;
    struct pair pair = {drained_end(0), drained_end(1)};
    pair_warm_up(&pair);
    world->has_recent_subprocess = false;
    account_for_warm_up(0, &pair.client);
    account_for_warm_up(1, &pair.server);
    world->must_be_fast = true;
}

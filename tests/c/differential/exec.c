/* Starting other programs, with the connection and without. */
#include <spawn.h>
#include <sys/wait.h>

#include "successor.h"

/* Defines the case twice: into a program with the library, and into one without. */
#define SUCCESSION_CASES(name, check)              \
    CASE(name)                                     \
    {                                              \
        check(by_##name);                          \
    }                                              \
    CASE(name##_without_the_library)               \
    {                                              \
        stop_preloading();                         \
        check(by_##name);                          \
    }

#define EXEC_CASES(name, call)                                                \
    static void by_##name##_by_the_only_holder(struct end *end)               \
    {                                                                         \
        char **argv = successor_command(end, end->fd, end->fd, UNREAD)->argv; \
        call;                                                                 \
        FAIL("%s failed", #name);                                             \
    }                                                                         \
    SUCCESSION_CASES(name##_by_the_only_holder, check_succession)

#define LISTED \
    argv[0], argv[1], argv[2], argv[3], argv[4], argv[5], argv[6], argv[7], argv[8], argv[9], NULL

EXEC_CASES(execve, execve(argv[0], argv, environ))
EXEC_CASES(execv, execv(argv[0], argv))
EXEC_CASES(execvp, execvp(argv[0], argv))
EXEC_CASES(execvpe, execvpe(argv[0], argv, environ))
EXEC_CASES(execl, execl(argv[0], LISTED))
EXEC_CASES(execlp, execlp(argv[0], LISTED))
EXEC_CASES(execle, execle(argv[0], LISTED, environ))
EXEC_CASES(fexecve, fexecve(open(argv[0], O_RDONLY | O_CLOEXEC), argv, environ))
EXEC_CASES(execveat, execveat(AT_FDCWD, argv[0], argv, environ, 0))

static void by_exec_with_nothing_unread(struct end *end)
{
    end_receive(end, UNREAD);
    char **argv = successor_command(end, end->fd, end->fd, 0)->argv;
    CHECK_OK(execv(argv[0], argv));
}
SUCCESSION_CASES(exec_with_nothing_unread, check_succession)

/* As inetd does. Nothing here may upset the parent of a vfork. */
static void exec_on_standard_streams(int fd, char **argv)
{
    if (dup2(fd, STDIN_FILENO) >= 0 && dup2(fd, STDOUT_FILENO) >= 0 && close(fd) == 0)
        execv(argv[0], argv);
    _exit(EXIT_FAILURE);
}

static void by_fork_dup_and_exec(struct end *end)
{
    char **argv = successor_command(end, STDIN_FILENO, STDOUT_FILENO, UNREAD)->argv;
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        exec_on_standard_streams(end->fd, argv);
    CHECK_OK(close(end->fd));
    await_success(child);
}
SUCCESSION_CASES(fork_dup_and_exec, check_succession)

static void by_vfork_dup_and_exec(struct end *end)
{
    char **argv = successor_command(end, STDIN_FILENO, STDOUT_FILENO, UNREAD)->argv;
    pid_t child = vfork();
    if (child == 0)
        exec_on_standard_streams(end->fd, argv);
    CHECK_OK(close(end->fd));
    await_success(child);
}
SUCCESSION_CASES(vfork_dup_and_exec, check_succession)

static void spawn_with_file_action(struct end *end, __typeof__(posix_spawn) spawn, int input,
                                   int output)
{
    char **argv = successor_command(end, input, output, UNREAD)->argv;
    posix_spawn_file_actions_t actions;
    CHECK_OK(fcntl(end->fd, F_SETFD, FD_CLOEXEC));
    CHECK_EQ(posix_spawn_file_actions_init(&actions), 0);
    CHECK_EQ(posix_spawn_file_actions_adddup2(&actions, end->fd, input), 0);
    CHECK_EQ(posix_spawn_file_actions_adddup2(&actions, end->fd, output), 0);
    pid_t child;
    CHECK_EQ(spawn(&child, argv[0], &actions, NULL, argv, environ), 0);
    CHECK_EQ(posix_spawn_file_actions_destroy(&actions), 0);
    await_success(child);
    CHECK_EQ(fcntl(end->fd, F_GETFD), FD_CLOEXEC);
    successor_resume(end);
}

static void by_posix_spawn_with_a_file_action(struct end *end)
{
    spawn_with_file_action(end, posix_spawn, STDIN_FILENO, STDOUT_FILENO);
}
SUCCESSION_CASES(posix_spawn_with_a_file_action, check_succession_and_return)

static void by_posix_spawnp_with_a_file_action(struct end *end)
{
    spawn_with_file_action(end, posix_spawnp, 50, 51);
}
SUCCESSION_CASES(posix_spawnp_with_a_file_action, check_succession_and_return)

static void run_by_system(struct command *command)
{
    CHECK_EQ(system(command->line), 0);
}

static void run_by_popen(struct command *command)
{
    FILE *output = popen(command->line, "r");
    CHECK(output);
    CHECK_EQ(fgetc(output), EOF);
    CHECK_EQ(pclose(output), 0);
}

static void run_by_posix_spawn(struct command *command)
{
    pid_t child;
    CHECK_EQ(posix_spawn(&child, command->argv[0], NULL, NULL, command->argv, environ), 0);
    await_success(child);
}

static void run_by_fork(struct command *command)
{
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        CHECK_OK(execv(command->argv[0], command->argv));
    await_success(child);
}

static void run_by_vfork(struct command *command)
{
    pid_t child = vfork();
    if (child == 0) {
        execv(command->argv[0], command->argv);
        _exit(EXIT_FAILURE);
    }
    await_success(child);
}

static struct command unrelated = {.argv = {"/bin/sh", "-c", "true"}, .line = "true"};

static struct pair close_on_exec_pair(void)
{
    struct pair pair = pair_with_unread();
    CHECK_OK(fcntl(pair.client.fd, F_SETFD, FD_CLOEXEC));
    CHECK_OK(ioctl(pair.server.fd, FIOCLEX));
    return pair;
}

/* A program that merely inherits the socket, while another holder lives, is not promised the
 * bytes that were unread. So they are read before it starts. */
#define STARTER_CASES(name)                                                  \
    static void by_##name##_passes_the_socket_on(struct end *end)            \
    {                                                                        \
        end_receive(end, UNREAD);                                            \
        run_by_##name(successor_command(end, end->fd, end->fd, 0));          \
        successor_resume(end);                                               \
    }                                                                        \
    SUCCESSION_CASES(name##_passes_the_socket_on, check_succession_and_return) \
    CASE(name##_of_a_bystander_loses_no_byte)                                \
    {                                                                        \
        struct pair pair = pair_with_unread();                               \
        run_by_##name(&unrelated);                                           \
        finish_on_any_path(&pair);                                           \
        if (path_expected() != PATH_RDMA)                                    \
            pair_warm_up(&pair);                                             \
    }                                                                        \
    CASE(name##_leaves_close_on_exec_sockets_fast)                           \
    {                                                                        \
        struct pair pair = close_on_exec_pair();                             \
        run_by_##name(&unrelated);                                           \
        finish_fast_again(&pair);                                            \
    }

STARTER_CASES(system)
STARTER_CASES(popen)
STARTER_CASES(posix_spawn)
STARTER_CASES(fork)
STARTER_CASES(vfork)

CASE(vfork_child_closes_only_its_own_descriptors)
{
    static struct pair pair;
    pair = pair_with_unread();
    pid_t child = vfork();
    if (child == 0) {
        dup2(STDERR_FILENO, pair.client.fd);
        close(pair.server.fd);
        close_range(3, ~0U, 0);
        execv(unrelated.argv[0], unrelated.argv);
        _exit(EXIT_FAILURE);
    }
    await_success(child);
    finish_fast(&pair);
}

CASE(failed_exec_loses_no_byte)
{
    struct pair pair = pair_with_unread();
    CHECK_ERRNO(execv("/dev/null/absent", unrelated.argv), ENOTDIR);
    finish_on_any_path(&pair);
}

CASE(failed_exec_leaves_close_on_exec_sockets_fast)
{
    struct pair pair = close_on_exec_pair();
    CHECK_ERRNO(execv("/dev/null/absent", unrelated.argv), ENOTDIR);
    finish_fast_again(&pair);
}

ROLE(sleeper)
{
    pause();
}

static void send_and_exec_a_sleeper(struct end *end)
{
    CHECK_OK(fcntl(end->fd, F_SETFD, FD_CLOEXEC));
    end_receive(end, UNREAD);
    end_send(end, MESSAGE);
    CHECK_OK(execl(own_program(), own_program(), "--role", "sleeper", NULL));
}

CASE(close_on_exec_ends_the_stream)
{
    struct remote remote = remote_start(send_and_exec_a_sleeper);
    end_receive(&remote.end, UNREAD + MESSAGE);
    expect_end_of_file(remote.end.fd);
    CHECK_CARRIED_UNTIL_RECALL(remote.end.fd, UNREAD);
    CHECK_OK(kill(remote.process, SIGKILL));
    await_killed(remote.process, SIGKILL);
}

static void exec_cat_after_the_half_close(struct end *end)
{
    CHECK_EQ(poll_one(end->fd, POLLRDHUP, LONG_WAIT_MS), POLLRDHUP);
    stop_preloading();
    exec_on_standard_streams(end->fd, (char *[]){"/bin/cat", NULL});
}

CASE(cat_echoes_bytes_whose_sender_has_already_finished)
{
    struct remote remote = remote_start(exec_cat_after_the_half_close);
    struct stream echo = {remote.end.out.key, remote.end.out.offset - UNREAD};
    end_send(&remote.end, MESSAGE);
    shut_down_writing(&remote.end);
    end_receive(&remote.end, UNREAD);
    stream_read(&echo, remote.end.fd, UNREAD + MESSAGE);
    remote_finish(&remote);
}

/* A connection stays fast beside holders that leave it alone, and is fast again when others have gone. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "holder.h"
#include "successor.h"
#include "support/unseen.h"

static void expect_sending_on_tcp(struct pair *pair)
{
    uint64_t sent = path_fast_sent(pair->server.fd);
    pair_drain(pair);
    ping_pong(pair, 3 * BUSY_ROUNDS);
    CHECK_EQ(path_fast_sent(pair->server.fd), sent);
}

/* Programs that are started with the socket. */

static void check_living_program(struct pair pair, enum start start)
{
    struct holder holder = holder_start(start);
    uint64_t received = path_fast_received(pair.server.fd);
    expect_sending_on_tcp(&pair);
    CHECK_CARRIED(pair.server.fd, 0, received + BUSY_ROUNDS * MESSAGE);
    take_turns_at_writing(&holder, &pair);
    end_send(&pair.client, MESSAGE);
    tell(&holder, RECEIVE, &pair.server, MESSAGE);
    holder_kill(&holder);
    finish_fast_again(&pair);
}

LANE_CASE(living_program_leaves_only_receiving_fast_until_it_is_killed)
{
    check_living_program(lending(pair_with_unread()), BY_SPAWN);
    check_living_program(lending(pair_with_unread()), BY_VFORK_AND_EXEC);
}

LANE_CASE(living_program_without_the_library_leaves_only_receiving_fast)
{
    stop_preloading();
    check_living_program(lending(pair_with_unread()), BY_SPAWN);
    check_living_program(lending(pair_connect()), BY_VFORK_AND_EXEC);
}

static void *run_command(void *command)
{
    return (void *)(intptr_t)system(command);
}

LANE_CASE(cancelled_system_leaves_the_connection_fast_again)
{
    struct pair pair = lending(pair_with_unread());
    int started[2];
    CHECK_OK(pipe(started));
    char command[64];
    snprintf(command, sizeof command, "echo >/dev/fd/%d; exec sleep 100", started[1]);
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, run_command, command), 0);
    CHECK_EQ(read(started[0], &(char){0}, 1), 1);
    CHECK_EQ(pthread_cancel(thread), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(result == PTHREAD_CANCELED);
    finish_fast_again(&pair);
}

LANE_CASE(program_finds_the_unread_bytes_and_closes_the_socket)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_SPAWN);
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    pair_drain(&pair);
    take_turns_at_writing(&holder, &pair);
    tell(&holder, CLOSE, &pair.server, 0);
    finish_fast_again(&pair);
    holder_finish(&holder);
}

LANE_CASE(daemon_left_behind_by_a_program_keeps_sending_on_tcp)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_SPAWN);
    tell(&holder, DAEMONIZE, &pair.server, 0);
    await_success(holder.process);
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    tell(&holder, EXIT, &pair.server, 0);
    finish_fast_again(&pair);
}

LANE_CASE(program_that_sends_the_socket_away_keeps_sending_on_tcp)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(BY_SPAWN);
    /* The message is never received, so no process has a descriptor for the copy. */
    struct order order = {.verb = PASS_BACK, .end = pair.server};
    CHECK_EQ(write(holder.channel, &order, sizeof order), sizeof order);
    holder_finish(&holder);
    expect_sending_on_tcp(&pair);
}

LANE_CASE(forked_child_turns_into_a_program_without_the_library)
{
    stop_preloading();
    struct pair pair = lending(pair_with_unread());
    struct holder holder = holder_start(BY_FORK);
    tell(&holder, EXEC, &pair.server, 0);
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    holder_kill(&holder);
    finish_fast_again(&pair);
}

/* Children that were forked before the connection had a lane. */

LANE_CASE(promoted_beside_idle_and_killed_children)
{
    struct pair pair = pair_connect();
    struct holder idle = holder_start(BY_FORK), killed = holder_start(BY_FORK);
    holder_kill(&killed);
    pair_warm_up(&pair);
    holder_finish(&idle);
    finish_fast(&pair);
}

static void check_child_wakes_up(enum verb first)
{
    struct pair pair = pair_connect();
    struct holder idle = holder_start(BY_FORK), holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    pair_leave_unread(&pair, UNREAD);
    tell(&holder, first, &pair.server, first == SEND ? MESSAGE : UNREAD);
    if (first != RECEIVE_AT_ONCE)
        tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD + (first == SEND ? MESSAGE : 0));
    expect_sending_on_tcp(&pair);
    take_turns_at_writing(&holder, &pair);
    holder_finish(&holder);
    finish_fast_again(&pair);
    holder_finish(&idle);
    pair_close(&pair);
}

LANE_CASE(child_from_before_the_promotion_wakes_up)
{
    check_child_wakes_up(RECEIVE_AT_ONCE);
    check_child_wakes_up(POLL);
    check_child_wakes_up(SEND);
}

LANE_CASE(child_promotes_beside_its_idle_parent_and_is_killed)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    converse_until_fast(&holder, &pair.server, &pair.client);
    tell(&holder, SEND, &pair.server, UNREAD);
    end_send(&pair.client, UNREAD);
    holder_kill(&holder);
    CHECK_EQ(unread_count(pair.server.fd), UNREAD);
    end_send(&pair.server, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD + MESSAGE);
    finish_on_any_path(&pair);
}

LANE_CASE(child_takes_over_a_lane_that_its_parent_got_after_the_fork)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    leave_unread(&pair.client, &pair.server, UNREAD);
    CHECK_OK(close(pair.server.fd));
    tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

LANE_CASE(child_from_before_the_promotion_sends_urgent_data)
{
    struct pair pair = pair_connect();
    struct holder holder = holder_start(BY_FORK);
    pair_warm_up(&pair);
    leave_unread(&pair.server, &pair.client, UNREAD);
    tell(&holder, SEND_URGENT, &pair.server, 0);
    unseen_stream_read(&pair.client.in, pair.client.fd, UNREAD);
    CHECK_EQ(poll_one(pair.client.fd, POLLPRI, RETURN_LIMIT_MS), POLLPRI);
    CHECK_EQ(sockatmark(pair.client.fd), 1);
    holder_finish(&holder);
}

LANE_CASE(failed_exec_leaves_the_connection_fast_again)
{
    struct pair pair = lending(pair_with_unread());
    CHECK_EQ(execl("/no/such/program", "program", NULL), -1);
    finish_fast_again(&pair);
    pair_close(&pair);
}

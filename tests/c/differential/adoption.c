/* A process that gets a connection by a message or through exec makes it fast again, once no other can write to it. */
#include <fcntl.h>

#include "holder.h"
#include "support/unseen.h"

static void check_adopted_from_message(struct pair (*connect)(void))
{
    struct holder first = holder_start(BY_FORK), second = holder_start(BY_FORK);
    struct pair pair = connect();
    int own = pair.server.fd;
    tell(&first, TAKE, &pair.server, 0);
    CHECK_OK(close(own));
    tell(&first, RECEIVE, &pair.server, pair.client.out.offset - pair.server.in.offset);
    end_receive(&pair.client, pair.server.out.offset - pair.client.in.offset);
    converse_until_fast(&first, &pair.server, &pair.client);

    /* And on, by way of this process. */
    struct order order = {.verb = PASS_BACK, .end = pair.server};
    CHECK_EQ(write(first.channel, &order, sizeof order), sizeof order);
    exchange_descriptor(first.channel, &own, false);
    CHECK_EQ(read(first.channel, &order, sizeof order), sizeof order);
    holder_finish(&first);
    pair.server.fd = own;
    tell(&second, TAKE, &pair.server, 0);
    CHECK_OK(close(own));
    converse_until_fast(&second, &pair.server, &pair.client);
    holder_finish(&second);
    expect_end_of_file(pair.client.fd);
}

LANE_CASE(new_connection_is_adopted_from_a_message)
{
    check_adopted_from_message(pair_connect);
}

LANE_CASE(fast_connection_is_adopted_from_a_message)
{
    check_adopted_from_message(pair_with_unread);
}

LANE_CASE(adopter_sends_on_tcp_until_the_sender_closes)
{
    struct holder holder = holder_start(BY_FORK);
    struct pair pair = pair_fast();
    int own = pair.server.fd;
    tell(&holder, TAKE, &pair.server, 0);
    struct path_info info = converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS);
    CHECK_EQ(info.shm_sent, 0);
    CHECK_EQ(info.shm_received > 0, path_expected() == PATH_SHM);
    tell(&holder, SEND, &pair.server, MESSAGE);
    stream_write(&pair.server.out, own, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, 2 * MESSAGE);
    CHECK_OK(close(own));
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

static void check_adopter_has_a_rival(bool is_sent_twice)
{
    struct holder holder = holder_start(BY_FORK), rival = holder_start(BY_FORK);
    struct pair pair = pair_connect();
    struct end own = pair.server, rivals = own;
    tell(&holder, TAKE, &pair.server, 0);
    if (is_sent_twice) {
        tell(&rival, TAKE, &rivals, 0);
    } else {
        holder_finish(&rival);
        rival = holder_start(BY_FORK);
    }
    CHECK_OK(close(own.fd));
    CHECK_EQ(converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS).shm_sent, 0);
    tell(&holder, SEND, &pair.server, MESSAGE);
    rivals.out = pair.server.out;
    tell(&rival, SEND, &rivals, MESSAGE);
    unseen_stream_read(&pair.client.in, pair.client.fd, 2 * MESSAGE);
    holder_finish(&holder);
    holder_finish(&rival);
}

LANE_CASE(socket_that_was_sent_twice_sends_on_tcp)
{
    check_adopter_has_a_rival(true);
}

LANE_CASE(socket_whose_sender_has_forked_sends_on_tcp)
{
    check_adopter_has_a_rival(false);
}

LANE_CASE(connection_is_adopted_through_each_exec_of_its_only_holder)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(BY_FORK);
    CHECK_OK(close(pair.server.fd));
    for (int restart = 0; restart < 3; restart++) {
        converse_until_fast(&holder, &pair.server, &pair.client);
        end_send(&pair.client, UNREAD);
        tell(&holder, SEND, &pair.server, UNREAD);
        tell(&holder, EXEC, &pair.server, 0);
        tell(&holder, RECEIVE_AT_ONCE, &pair.server, UNREAD);
        end_receive(&pair.client, UNREAD);
    }
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

static void check_adopted_from_parent(enum start start)
{
    struct pair pair = lending(pair_fast());
    struct holder holder = holder_start(start);
    if (start == BY_FORK)
        tell(&holder, EXEC, &pair.server, 0);
    CHECK_EQ(converse(&holder, &pair.server, &pair.client, BUSY_ROUNDS).shm_sent, 0);
    take_turns_at_writing(&holder, &pair);
    CHECK_OK(close(pair.server.fd));
    converse_until_fast(&holder, &pair.server, &pair.client);
    holder_finish(&holder);
}

LANE_CASE(connection_is_adopted_through_exec_once_the_parent_closes)
{
    check_adopted_from_parent(BY_FORK);
    check_adopted_from_parent(BY_VFORK_AND_EXEC);
}

CASE(a_socket_that_was_passed_on_can_be_locked_whole)
{
    struct pair pair = pair_fast();
    int channel[2], copy = -1;
    CHECK_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    exchange_descriptor(channel[0], &pair.server.fd, true);
    exchange_descriptor(channel[1], &copy, false);
    CHECK_OK(lockf(pair.server.fd, F_TLOCK, 0));
    CHECK_OK(lockf(pair.server.fd, F_ULOCK, 0));
    struct flock whole = {.l_type = F_WRLCK};
    CHECK_OK(fcntl(pair.server.fd, F_SETLK, &whole));
    CHECK_OK(fcntl(pair.server.fd, F_OFD_GETLK, &whole));
    CHECK(whole.l_type == F_WRLCK && whole.l_start == 0 && whole.l_len == 0);
}

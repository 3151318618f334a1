#include "remote.h"

enum { PING_BYTES = 16, WARM_UP_LIMIT_MS = 10000 };
enum word { PING, PING_WAS_FAST, PING_WAS_SLOW, LEAVE_UNREAD, DONE, RUN_BODY };

/* The processes take turns over a side channel. A reader that slept on the connection itself
 * would get its bytes through the kernel. */
static void say(int channel, enum word word)
{
    CHECK_EQ(write(channel, &word, sizeof word), sizeof word);
}

static enum word hear(int channel)
{
    enum word word;
    CHECK_EQ(read(channel, &word, sizeof word), sizeof word);
    return word;
}

static bool sends_on_expected_path(struct end *end, size_t length)
{
    uint64_t before = path_fast_sent(end->fd);
    end_send(end, length);
    bool fast = path_fast_sent(end->fd) == before + length;
    return path_info(end->fd).path == path_expected() && fast == (path_expected() != PATH_TCP);
}

static void follow(int channel, struct end *end)
{
    for (enum word word; (word = hear(channel)) != RUN_BODY;) {
        if (word == PING) {
            end_receive(end, PING_BYTES);
            say(channel, sends_on_expected_path(end, PING_BYTES) ? PING_WAS_FAST : PING_WAS_SLOW);
        } else {
            CHECK(sends_on_expected_path(end, UNREAD));
            await_unread(end->fd, UNREAD);
            say(channel, DONE);
        }
    }
}

static void lead(int channel, struct end *end)
{
    int64_t deadline = now_ms() + WARM_UP_LIMIT_MS;
    for (bool fast = false; !fast;) {
        if (now_ms() > deadline) {
            CHECK_PATH(end->fd);
            FAIL("the expected path is in force, but does not carry a ping-pong");
        }
        fast = sends_on_expected_path(end, PING_BYTES);
        say(channel, PING);
        fast &= hear(channel) == PING_WAS_FAST;
        end_receive(end, PING_BYTES);
    }
    CHECK(sends_on_expected_path(end, UNREAD));
    say(channel, LEAVE_UNREAD);
    CHECK_EQ(hear(channel), DONE);
    await_unread(end->fd, UNREAD);
}

static struct remote start(void (*body)(struct end *), bool warm)
{
    int channels[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels));
    struct pair streams = pair_of(-1, -1);
    struct address address;

    pid_t process = CHECK_OK(fork());
    int channel = channels[process == 0];
    CHECK_OK(close(channels[process != 0]));
    if (process == 0) {
        CHECK_EQ(read(channel, &address, sizeof address), sizeof address);
        streams.client.fd = connect_to(&address);
        follow(channel, &streams.client);
        CHECK_OK(close(channel));
        body(&streams.client);
        exit(EXIT_SUCCESS);
    }

    int listener = listener_open(&address);
    CHECK_EQ(write(channel, &address, sizeof address), sizeof address);
    streams.server.fd = CHECK_OK(accept(listener, NULL, NULL));
    CHECK_OK(close(listener));
    if (warm)
        lead(channel, &streams.server);
    say(channel, RUN_BODY);
    CHECK_OK(close(channel));
    return (struct remote){process, streams.server};
}

struct remote remote_start(void (*body)(struct end *))
{
    return start(body, true);
}

struct remote remote_start_cold(void (*body)(struct end *))
{
    return start(body, false);
}

void remote_finish(struct remote *remote)
{
    expect_end_of_file(remote->end.fd);
    await_success(remote->process);
}

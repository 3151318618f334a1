/* The client, which checks every byte. TEST_SECONDS and TEST_PERCENT_OF_A_CORE set length and pace. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "soak.h"

/* The first connections, one to each server, last for the whole run. */
enum { EVENT_SERVER, THREADED_SERVER, SERVERS };
enum { PROCESSES = SERVERS + 1, SAMPLES = 12, WARM_UP_SAMPLES = 3, PING = 16 };

static struct server servers[SERVERS];
static long dialled[SERVERS];
static struct end ends[MOST_CONNECTIONS];
static struct random dice;
static struct {
    unsigned long long bytes, fast_bytes, connections, forks, kills, hand_overs;
} totals;

static void open_end(int index)
{
    struct stream stream = {.key = totals.connections++};
    ends[index] = (struct end){connect_to(&servers[index % SERVERS].address), stream, stream};
    dialled[index % SERVERS]++;
}

static uint64_t fast_bytes(int fd)
{
    return path_fast_sent(fd) + path_fast_received(fd);
}

static void count_end(struct end *end)
{
    totals.bytes += end->out.offset + end->in.offset;
    totals.fast_bytes += fast_bytes(end->fd);
}

static void close_end(int index)
{
    count_end(&ends[index]);
    CHECK_OK(close(ends[index].fd));
}

static void send_some(struct end *end)
{
    static const size_t limits[] = {100, 100, 100, 2000, 2000, LARGEST_MESSAGE};
    end_send(end, random_between(&dice, 1, limits[random_below(&dice, sizeof limits / sizeof *limits)]));
}

static void receive_echo(struct end *end)
{
    if (random_one_in(&dice, 2))
        CHECK_EQ(poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, -1), 1);
    end_receive(end, end->out.offset - end->in.offset);
}

static void converse(struct end *first, int count, unsigned rounds)
{
    while (rounds-- > 0) {
        for (int i = 0; i < count; i++)
            send_some(&first[i]);
        for (int i = 0; i < count; i++)
            receive_echo(&first[i]);
    }
}

/* The child reads an echo that was under way at the fork, and the parent goes on after it. */
static void lend_to_child(struct end *end)
{
    send_some(end);
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        receive_echo(end);
        _exit(EXIT_SUCCESS);
    }
    await_success(child);
    end->in = end->out;
    totals.forks++;
}

/* The child takes the connection over, and is killed in the middle of its traffic. */
static void lose_to_killed_child(int index)
{
    int ready[2];
    CHECK_OK(pipe(ready));
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        for (int other = 0; other < MOST_CONNECTIONS; other++)
            if (other != index)
                CHECK_OK(close(ends[other].fd));
        converse(&ends[index], 1, random_below(&dice, 200));
        CHECK_OK(close(ready[1]));
        converse(&ends[index], 1, -1);
    }
    close_end(index);
    CHECK_OK(close(ready[1]));
    CHECK_EQ(read(ready[0], &(char){0}, 1), 0);
    CHECK_OK(close(ready[0]));
    usleep(random_below(&dice, 300));
    CHECK_OK(kill(child, SIGKILL));
    await_killed(child, SIGKILL);
    totals.kills++;
}

static void converse_until_fast(struct end *end)
{
    uint64_t before = fast_bytes(end->fd);
    do
        converse(end, 1, 1);
    while (path_expected() != PATH_TCP && fast_bytes(end->fd) == before);
}

/* The event server forks while it has unread bytes of a peer that has died. That takes the largest buffer of any step. Left to
 * chance it happens too seldom to tell a leak from a heap that has grown once. */
static void strand_bytes_at_a_fork(void)
{
    pid_t child = CHECK_OK(fork());
    if (child == 0) {
        for (int i = 0; i < MOST_CONNECTIONS; i++)
            CHECK_OK(close(ends[i].fd));
        open_end(EVENT_SERVER);
        converse_until_fast(&ends[EVENT_SERVER]);
        pause_event_server();
        end_send(&ends[EVENT_SERVER], PING);
        raise(SIGKILL);
    }
    await_killed(child, SIGKILL);
    dialled[EVENT_SERVER]++, totals.connections++, totals.kills++;
    fork_and_resume_event_server();
}

static void finish_through_stdio(struct end *end)
{
    char bytes[PING];
    end_send(end, PING);
    await_unread(end->fd, PING);
    FILE *input = fdopen(end->fd, "r");
    CHECK(input != NULL);
    CHECK_EQ(fread(bytes, 1, PING, input), PING);
    stream_consume(&end->in, bytes, PING);
    count_end(end);
    CHECK_OK(fclose(input));
    totals.hand_overs++;
}

static void act(void)
{
    int any = random_below(&dice, MOST_CONNECTIONS);
    int passing = random_between(&dice, SERVERS, MOST_CONNECTIONS - 1);
    switch (random_below(&dice, 12)) {
    case 0: close_end(passing); break;
    case 1: send_some(&ends[passing]), close_end(passing); break;
    case 2: lose_to_killed_child(passing); break;
    case 3: finish_through_stdio(&ends[passing]); break;
    case 4: return lend_to_child(&ends[any]);
    case 5 ... 6: return converse(ends, MOST_CONNECTIONS, random_below(&dice, 30));
    default: return converse(&ends[any], 1, random_below(&dice, 400));
    }
    open_end(passing);
}

static void pace(int64_t start, unsigned percent)
{
    int64_t used = processor_us(getpid());
    for (int i = 0; i < SERVERS; i++)
        used += processor_us(servers[i].pid);
    int64_t ahead = used * 100 / percent - (now_us() - start);
    if (ahead > 0)
        usleep(ahead);
}

/* With only the lasting connections open, each of them on the fast path. */
static void take_samples(struct usage samples[PROCESSES])
{
    for (int i = 0; i < SERVERS; i++) {
        while (*servers[i].closed < dialled[i] - 1) {
            CHECK_EQ(waitpid(servers[i].pid, NULL, WNOHANG), 0);
            usleep(1000);
        }
        converse_until_fast(&ends[i]);
        samples[i] = usage_of(servers[i].pid);
    }
    samples[SERVERS] = usage_of(getpid());
}

CASE(soak)
{
    static const char *const names[PROCESSES] = {"event server", "threaded server", "client"};
    int64_t start = now_us(), length = setting_number("TEST_SECONDS", 3) * 1000000;
    unsigned percent = setting_number("TEST_PERCENT_OF_A_CORE", 200);
    struct usage samples[SAMPLES][PROCESSES];
    setlinebuf(stdout);
    dice = random_seeded(setting_number("TEST_SEED", 1));
    servers[EVENT_SERVER] = start_event_server();
    servers[THREADED_SERVER] = start_threaded_server();
    for (int i = 0; i < SERVERS; i++)
        open_end(i);

    for (int sample = 0; sample < SAMPLES; sample++) {
        for (int i = SERVERS; i < MOST_CONNECTIONS; i++)
            open_end(i);
        do {
            for (int i = 0; i < 24; i++)
                act();
            strand_bytes_at_a_fork();
            pace(start, percent);
        } while (now_us() < start + length * (sample + 1) / SAMPLES);
        for (int i = SERVERS; i < MOST_CONNECTIONS; i++)
            close_end(i);
        take_samples(samples[sample]);
        printf("%5lld s:", (long long)(now_us() - start) / 1000000);
        for (struct usage *usage = samples[sample]; usage < samples[sample] + PROCESSES; usage++)
            printf("  %ld descriptors, %ld KiB", usage->descriptors, usage->resident_kib);
        putchar('\n');
    }

    for (int i = 0; i < SERVERS; i++)
        close_end(i);
    printf("bytes=%llu fast_bytes=%llu connections=%llu forks=%llu kills=%llu hand_overs=%llu\n",
           totals.bytes, totals.fast_bytes, totals.connections, totals.forks, totals.kills,
           totals.hand_overs);
    for (int i = 0; i < PROCESSES; i++)
        check_flat(names[i], samples[WARM_UP_SAMPLES][i], samples[SAMPLES - 1][i]);
    CHECK(totals.forks > 0 && totals.kills > 0 && totals.hand_overs > 0);
    CHECK_EQ(totals.fast_bytes > 0, path_expected() != PATH_TCP);
}

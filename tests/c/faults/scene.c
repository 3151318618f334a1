#include "scene.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

enum { LARGEST_CALL = 48 * 1024, QUIET_BYTES = 2000, HEAD_START_CALLS = 200 };

static const struct scene *current;

static void describe_scene(void)
{
    fprintf(stderr,
            "seed %llu, style %d: the victim sent %llu of %llu and received %llu, "
            "the survivor sent %llu and received %llu%s\n",
            (unsigned long long)current->seed, current->style, current->of_victim.accepted,
            current->of_victim.offered, current->of_victim.received, current->of_survivor.accepted,
            current->of_survivor.received, current->was_reset ? " before a reset" : "");
}

static bool is_quiet(unsigned round)
{
    return round % 2 == 0;
}

static size_t message_size(const struct actor *actor, bool is_reply)
{
    static const size_t limits[] = {100, 100, 100, 4000, 4000, 4000, 40000, 700000};
    struct random random = random_seeded(actor->scene->seed << 32 | actor->round << 1 | is_reply);
    size_t limit = limits[random_below(&random, sizeof limits / sizeof *limits)];
    return random_between(&random, 1, is_quiet(actor->round) ? MIN(limit, QUIET_BYTES) : limit);
}

static void await_post(sem_t *semaphore)
{
    CHECK_OK(TEMP_FAILURE_RETRY(sem_wait(semaphore)));
}

static void await_ready(struct actor *actor, short events)
{
    struct epoll_event event = {.events = events};
    if (actor->style == POLLING)
        CHECK_EQ(poll(&(struct pollfd){actor->end.fd, events, 0}, 1, -1), 1);
    if (actor->style == EPOLL_LEVEL)
        CHECK_OK(epoll_ctl(actor->set, EPOLL_CTL_MOD, actor->end.fd, &event));
    if (actor->style == EPOLL_LEVEL || actor->style == EPOLL_EDGE)
        CHECK_EQ(epoll_wait(actor->set, &event, 1, -1), 1);
    if (actor->style == RETRYING)
        usleep(50);
}

/* False at the connection's end, with errno 0 for a clean one. */
static bool transfer(struct actor *actor, size_t length, bool sends)
{
    static char buffer[LARGEST_CALL];
    struct end *end = &actor->end;
    while (length > 0) {
        ssize_t count = MIN(length, sizeof buffer);
        if (sends) {
            stream_fill(&end->out, buffer, count);
            actor->account->offered = end->out.offset + count;
        }
        count = sends ? send(end->fd, buffer, count, MSG_NOSIGNAL) : read(end->fd, buffer, count);
        if (count < 0 && errno == EAGAIN && actor->style != BLOCKING) {
            await_ready(actor, sends ? POLLOUT : POLLIN);
            continue;
        }
        if (count <= 0) {
            errno = count == 0 ? 0 : errno;
            return false;
        }
        if (sends) {
            actor->account->accepted = end->out.offset += count;
        } else {
            stream_consume(&end->in, buffer, count);
            actor->account->received = end->in.offset;
        }
        length -= count;
    }
    return true;
}

void send_request(struct actor *victim)
{
    CHECK(transfer(victim, message_size(victim, false), true));
    if (is_quiet(victim->round))
        CHECK_OK(sem_post(&victim->scene->to_survivor));
}

void await_reply(struct actor *victim)
{
    if (is_quiet(victim->round))
        await_post(&victim->scene->to_victim);
}

void receive_reply(struct actor *victim)
{
    CHECK(transfer(victim, message_size(victim, true), false));
    victim->round++;
}

void play_round(struct actor *victim)
{
    send_request(victim);
    await_reply(victim);
    receive_reply(victim);
}

void play_rounds(struct actor *victim, unsigned at_least)
{
    for (unsigned played = 0; played < at_least || !is_quiet(victim->round); played++)
        play_round(victim);
}

void play_until_fast(struct actor *victim)
{
    int fd = victim->end.fd;
    uint64_t sent = path_fast_sent(fd), received = path_fast_received(fd);
    do
        play_rounds(victim, 1);
    while (path_expected() != PATH_TCP &&
           (path_fast_sent(fd) == sent || path_fast_received(fd) == received));
    CHECK_CARRIED(fd, 1, 1);
}

static void adopt_style(struct actor *actor, enum style style)
{
    actor->style = style;
    if (style != BLOCKING)
        CHECK_OK(fcntl(actor->end.fd, F_SETFL, O_NONBLOCK));
    if (style == EPOLL_LEVEL || style == EPOLL_EDGE) {
        struct epoll_event event = {.events = style == EPOLL_EDGE ? EPOLLIN | EPOLLOUT | EPOLLET : 0};
        actor->set = CHECK_OK(epoll_create1(0));
        CHECK_OK(epoll_ctl(actor->set, EPOLL_CTL_ADD, actor->end.fd, &event));
    }
    /* A socket that never waits would keep receiving on TCP. */
    if (style == RETRYING)
        CHECK_OK(poll(&(struct pollfd){actor->end.fd, POLLIN, 0}, 1, 0));
}

static void survive(struct actor *survivor)
{
    struct scene *scene = survivor->scene;
    for (;; survivor->round++) {
        if (is_quiet(survivor->round) && !scene->disturbed)
            await_post(&scene->to_survivor);
        if (!transfer(survivor, message_size(survivor, false), false)) {
            CHECK(errno == 0 || errno == ECONNRESET);
            break;
        }
        if (!transfer(survivor, message_size(survivor, true), true)) {
            CHECK(errno == EPIPE || errno == ECONNRESET);
            break;
        }
        if (is_quiet(survivor->round))
            CHECK_OK(sem_post(&scene->to_victim));
    }
    scene->was_reset = errno != 0;
    scene->fast_bytes = path_fast_sent(survivor->end.fd) + path_fast_received(survivor->end.fd);

    /* A write must report the peer's end too. These bytes are not part of the checked stream. */
    survivor->account = &(struct account){0};
    while (transfer(survivor, QUIET_BYTES, true))
        ;
    CHECK(errno == EPIPE || errno == ECONNRESET);
}

static pid_t start_actor(struct scene *scene, int listener, const struct address *address,
                         script *play)
{
    pid_t child = CHECK_OK(fork());
    if (child != 0)
        return child;
    bool is_victim = play != survive, connects = is_victim == scene->victim_connects;
    int fd = connects ? connect_to(address) : CHECK_OK(accept(listener, NULL, NULL));
    CHECK_OK(close(listener));
    struct actor actor = {
        .scene = scene,
        .account = is_victim ? &scene->of_victim : &scene->of_survivor,
        .end = {fd, {.key = 2 * scene->seed + is_victim}, {.key = 2 * scene->seed + !is_victim}},
    };
    if (is_victim) {
        CHECK_OK(sem_post(&scene->to_survivor));
        await_post(&scene->to_victim);
    } else {
        await_post(&scene->to_survivor);
        adopt_style(&actor, scene->style);
        /* The end that is busy first listens for the rendezvous. Trials vary which one. */
        for (int call = 0; connects && call < HEAD_START_CALLS; call++)
            CHECK_ERRNO(recv(fd, &(char){0}, 1, MSG_DONTWAIT), EAGAIN);
        CHECK_OK(sem_post(&scene->to_victim));
    }
    play(&actor);
    exit(EXIT_SUCCESS);
}

struct scene *scene_start(uint64_t seed, script *play)
{
    struct scene *scene = shared_memory(sizeof *scene);
    *scene = (struct scene){.seed = seed, .style = seed / 2 % STYLES, .victim_connects = seed % 2};
    CHECK_OK(sem_init(&scene->to_victim, true, 0));
    CHECK_OK(sem_init(&scene->to_survivor, true, 0));
    CHECK_OK(sem_init(&scene->to_watcher, true, 0));
    current = scene;
    check_failure_hook = describe_scene;

    struct address address;
    int listener = listener_open(&address);
    scene->victim = start_actor(scene, listener, &address, play);
    scene->survivor = start_actor(scene, listener, &address, survive);
    CHECK_OK(close(listener));
    return scene;
}

void scene_disturb(struct scene *scene)
{
    scene->disturbed = true;
    CHECK_OK(sem_post(&scene->to_survivor));
}

void scene_await_delivery(struct scene *scene)
{
    scene_disturb(scene);
    while (scene->of_survivor.received < scene->of_victim.accepted)
        usleep(100);
}

static uint64_t judge(struct scene *scene, bool may_lose_bytes)
{
    scene_disturb(scene);
    await_success(scene->survivor);
    CHECK_LE(scene->of_survivor.received, scene->of_victim.offered);
    if (!(scene->was_reset && may_lose_bytes)) {
        CHECK_GE(scene->of_survivor.received, scene->of_victim.accepted);
        if (scene->was_reset)
            CHECK_LT(scene->of_victim.received, scene->of_survivor.offered);
    }
    uint64_t fast_bytes = scene->fast_bytes;
    check_failure_hook = NULL;
    CHECK_OK(munmap(scene, sizeof *scene));
    return fast_bytes;
}

uint64_t scene_judge_killed(struct scene *scene)
{
    return judge(scene, path_expected() == PATH_RDMA);
}

uint64_t scene_judge_complete(struct scene *scene)
{
    return judge(scene, false);
}

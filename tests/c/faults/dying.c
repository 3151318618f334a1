/* Peers that are killed or stopped, at each step and at random moments.
 *
 * RSRS_PROMOTE_AFTER=4 keeps the steps of a promotion few. TEST_KILLS and TEST_SEED set the random
 * trials, TEST_STEP_STRIDE thins out the others. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stepper.h"

enum { MOST_ROUNDS_BEFORE = 12, LONGEST_DELAY_US = 400 };

static void promotion(struct actor *victim)
{
    steps_begin();
    play_until_fast(victim);
    steps_end(victim);
}

static void demotion(struct actor *victim)
{
    play_until_fast(victim);
    send_request(victim);
    steps_begin();
    CHECK_OK(setsockopt(victim->end.fd, SOL_SOCKET, SO_TIMESTAMP, &(int){1}, sizeof(int)));
    await_reply(victim);
    receive_reply(victim);
    send_request(victim);
    steps_end(victim);
    receive_reply(victim);
}

static void forking(struct actor *victim)
{
    play_until_fast(victim);
    send_request(victim);
    await_reply(victim);
    steps_begin();
    fork_briefly();
    receive_reply(victim);
    send_request(victim);
    steps_end(victim);
    receive_reply(victim);
}

/* The reply is still unread, so the library must have it recalled. */
static void hand_over(struct actor *victim)
{
    play_until_fast(victim);
    send_request(victim);
    await_reply(victim);
    steps_begin();
    CHECK_OK(dup2(victim->end.fd, STDIN_FILENO));
    receive_reply(victim);
    send_request(victim);
    steps_end(victim);
    receive_reply(victim);
}

static void exiting(struct actor *victim)
{
    play_until_fast(victim);
    steps_begin();
    send_request(victim);
}

static void closing(struct actor *victim)
{
    exiting(victim);
    CHECK_OK(close(victim->end.fd));
}

static void shutting_down(struct actor *victim)
{
    exiting(victim);
    CHECK_OK(shutdown(victim->end.fd, SHUT_WR));
    await_reply(victim);
    receive_reply(victim);
    CHECK_OK(close(victim->end.fd));
}

static void one_send(struct actor *victim)
{
    play_until_fast(victim);
    char byte;
    stream_fill(&victim->end.out, &byte, 1);
    victim->account->offered++;
    steps_begin();
    CHECK_EQ(send(victim->end.fd, &byte, 1, 0), 1);
    victim->account->accepted++;
    steps_end(victim);
}

static uint64_t kill_victim(struct scene *scene)
{
    CHECK_OK(kill(scene->victim, SIGKILL));
    await_killed(scene->victim, SIGKILL);
    return scene_judge_killed(scene);
}

/* For a victim that has been sent SIGSTOP. It may have been past its last chance to stop. */
static void resume_after_delivery(struct scene *scene)
{
    siginfo_t info;
    CHECK_OK(waitid(P_PID, scene->victim, &info, WSTOPPED | WEXITED | WNOWAIT));
    scene_await_delivery(scene);
    CHECK_OK(kill(scene->victim, SIGCONT));
}

static uint64_t stop_halted_victim(struct scene *scene)
{
    CHECK_OK(kill(scene->victim, SIGSTOP));
    release(scene);
    resume_after_delivery(scene);
    await_success(scene->victim);
    return scene_judge_complete(scene);
}

static void report(unsigned trials, uint64_t fast_bytes)
{
    printf("%s: trials=%u fast_bytes=%llu\n", case_name(), trials, (unsigned long long)fast_bytes);
    CHECK_GT(trials, 0);
    CHECK_EQ(fast_bytes > 0, path_expected() != PATH_TCP);
    fflush(stdout);
}

static void at_each_step(script *play, enum grain grain, uint64_t (*strike)(struct scene *))
{
    unsigned trials = 0;
    uint64_t fast_bytes = 0;
    for (unsigned side = 0; side < 2; side++) {
        for (unsigned step = 0;; step += step_stride(), trials++) {
            struct scene *scene = scene_start(2 * trials + side, play);
            if (!halt_at(scene, grain, step)) {
                fast_bytes += scene_judge_complete(scene);
                break;
            }
            fast_bytes += strike(scene);
        }
    }
    report(trials, fast_bytes);
}

#define STEPPED_CASES(part)                                   \
    TAGGED_CASE(killed_at_each_step_of_##part, "dying")       \
    {                                                         \
        at_each_step(part, SYSTEM_CALLS, kill_victim);        \
    }                                                         \
    TAGGED_CASE(stopped_at_each_step_of_##part, "dying")      \
    {                                                         \
        at_each_step(part, SYSTEM_CALLS, stop_halted_victim); \
    }

STEPPED_CASES(promotion)
STEPPED_CASES(demotion)
STEPPED_CASES(forking)
STEPPED_CASES(hand_over)
STEPPED_CASES(exiting)
STEPPED_CASES(closing)
STEPPED_CASES(shutting_down)

/* A send through the ring makes no system call. */
TAGGED_CASE(killed_at_each_instruction_of_a_send, "instructions")
{
    at_each_step(one_send, INSTRUCTIONS, kill_victim);
}

static void life(struct actor *victim)
{
    struct scene *scene = victim->scene;
    struct random random = random_seeded(scene->seed);
    if (!random_one_in(&random, 4))
        play_until_fast(victim);
    play_rounds(victim, random_below(&random, MOST_ROUNDS_BEFORE));
    CHECK_OK(sem_post(&scene->to_watcher));
    while (!scene->passed) {
        play_round(victim);
        if (random_one_in(&random, 16))
            fork_briefly();
    }
}

static uint64_t stop_running_victim(struct scene *scene)
{
    CHECK_OK(kill(scene->victim, SIGSTOP));
    resume_after_delivery(scene);
    scene->passed = true;
    await_success(scene->victim);
    return scene_judge_complete(scene);
}

static void at_random_moments(uint64_t (*strike)(struct scene *))
{
    unsigned trials = setting_number("TEST_KILLS", 100);
    uint64_t first = setting_number("TEST_SEED", 1), fast_bytes = 0;
    struct random random = random_seeded(first);
    for (uint64_t seed = first; seed < first + trials; seed++) {
        struct scene *scene = scene_start(seed, life);
        CHECK_OK(sem_wait(&scene->to_watcher));
        usleep(random_below(&random, LONGEST_DELAY_US));
        fast_bytes += strike(scene);
    }
    report(trials, fast_bytes);
}

TAGGED_CASE(killed_at_random_moments, "dying")
{
    at_random_moments(kill_victim);
}

TAGGED_CASE(stopped_at_random_moments, "dying")
{
    at_random_moments(stop_running_victim);
}

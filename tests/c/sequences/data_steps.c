/* The steps that move bytes. */
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <unistd.h>

#include "world.h"

enum { GUARD = 0x5a };

static char outgoing[MAX_SIZE], incoming[MAX_SIZE + 1];

static ssize_t or_errno(ssize_t result)
{
    return result < 0 ? -errno : result;
}

/* Uneven pieces, some of them empty. */
static struct msghdr cut_up(char *buffer, const struct step *step)
{
    static struct iovec vector[MAX_PIECES];
    struct random random = random_seeded(step->size);
    size_t left = step->size;
    for (unsigned i = 0; i < step->pieces; i++) {
        size_t share = MIN(left, 2 * left / (step->pieces - i) + 1);
        size_t length = i + 1 == step->pieces ? left : random_below(&random, share + 1);
        vector[i] = (struct iovec){buffer + step->size - left, length};
        left -= length;
    }
    return (struct msghdr){.msg_iov = vector, .msg_iovlen = step->pieces};
}

static ssize_t send_as_two_messages(int fd, size_t size, int flags)
{
    struct iovec halves[] = {{outgoing, size / 2}, {outgoing + size / 2, size - size / 2}};
    struct mmsghdr messages[] = {
        {.msg_hdr = {.msg_iov = &halves[0], .msg_iovlen = 1}},
        {.msg_hdr = {.msg_iov = &halves[1], .msg_iovlen = 1}},
    };
    /* An empty first message would hide the second one's error. */
    int first = size < 2, count = sendmmsg(fd, messages + first, 2 - first, flags);
    return count < 0 ? -1 : (ssize_t)(messages[0].msg_len + messages[1].msg_len);
}

static ssize_t send_from_a_file(int fd, size_t size)
{
    int file = CHECK_OK(memfd_create("outgoing", 0));
    CHECK_EQ(pwrite(file, outgoing, size, 0), size);
    ssize_t sent = sendfile(fd, file, NULL, size);
    int error = errno;
    CHECK_EQ(lseek(file, 0, SEEK_CUR), MAX(sent, 0));
    CHECK_OK(close(file));
    errno = error;
    return sent;
}

/* Returns the flag that gives a call the wanted mode, or else sets it on the descriptor. */
static int choose_mode(unsigned end, bool blocking, bool takes_flags)
{
    if (blocking || !takes_flags)
        world_set_nonblocking(end, !blocking);
    return blocking ? 0 : MSG_DONTWAIT;
}

static void count_send(ssize_t result, uint64_t fast_bytes)
{
    struct totals *totals = &world->totals;
    totals->sends += result > 0;
    totals->bytes += MAX(result, 0);
    totals->fast_sends += fast_bytes > 0;
    totals->fast_bytes += fast_bytes;
    world->was_fast |= fast_bytes > 0;
}

static uint64_t fast_sent_since(int fd, uint64_t before)
{
    uint64_t after = path_fast_sent(fd);
    return after > before ? after - before : 0;
}

#define SEND_STEP(name, takes_flags, call)                                                    \
    void do_##name(const struct step *step)                                                   \
    {                                                                                         \
        int fd = world_fd(step);                                                              \
        size_t size = step->size;                                                             \
        bool blocking = step->wait && model_send_returns(&world->model, step->end, size);     \
        __attribute__((unused)) int flags = choose_mode(step->end, blocking, takes_flags);    \
        __attribute__((unused)) struct msghdr header = cut_up(outgoing, step);                \
        struct stream stream = world_outbound(step->end);                                     \
        stream_fill(&stream, outgoing, size);                                                 \
        uint64_t before = path_fast_sent(fd);                                                 \
        ssize_t result = or_errno(call);                                                      \
        model_saw_send(&world->model, step->end, size, result);                               \
        count_send(result, fast_sent_since(fd, before));                                      \
    }

SEND_STEP(write, false, write(fd, outgoing, size))
SEND_STEP(send, true, send(fd, outgoing, size, flags | MSG_NOSIGNAL))
SEND_STEP(writev, false, writev(fd, header.msg_iov, header.msg_iovlen))
SEND_STEP(sendmsg, true, sendmsg(fd, &header, flags))
SEND_STEP(sendmmsg, true, send_as_two_messages(fd, size, flags))
SEND_STEP(sendfile, false, send_from_a_file(fd, size))

static bool receive_may_block(const struct step *step, int flags)
{
    const struct model *model = &world->model;
    if (!step->wait || !model_receive_returns(model, step->end))
        return false;
    return !(flags & MSG_WAITALL) || model->sides[step->end].in.finished ||
           step->size <= model_unread(model, step->end);
}

static void check_received(const struct step *step, int flags, bool blocking, ssize_t result)
{
    struct stream stream = world_inbound(step->end);
    model_saw_receive(&world->model, step->end, step->size, flags, blocking, result);
    if (result > 0 && !(flags & MSG_TRUNC))
        stream_compare(&stream, incoming, result);
    CHECK_EQ(incoming[step->size], GUARD);
}

#define RECEIVE_STEP(name, takes_flags, more_flags, call)                       \
    void do_##name(const struct step *step)                                     \
    {                                                                           \
        int fd = world_fd(step);                                                \
        bool blocking = receive_may_block(step, more_flags);                    \
        int flags = choose_mode(step->end, blocking, takes_flags) | more_flags; \
        __attribute__((unused)) struct msghdr header = cut_up(incoming, step);  \
        incoming[step->size] = GUARD;                                           \
        check_received(step, flags, blocking, or_errno(call));                  \
    }

RECEIVE_STEP(read, false, 0, read(fd, incoming, step->size))
RECEIVE_STEP(recv, true, 0, recv(fd, incoming, step->size, flags))
RECEIVE_STEP(readv, false, 0, readv(fd, header.msg_iov, header.msg_iovlen))
RECEIVE_STEP(recvmsg, true, 0, recvmsg(fd, &header, flags))
RECEIVE_STEP(peek, true, MSG_PEEK, recvmsg(fd, &header, flags))
RECEIVE_STEP(waitall, true, MSG_WAITALL, recvmsg(fd, &header, flags))
RECEIVE_STEP(trunc, true, MSG_TRUNC, recv(fd, incoming, step->size, flags))

void do_burst(const struct step *step)
{
    for (unsigned i = 0; i < step->size; i++)
        do_send(&(struct step){.end = step->end, .slot = step->slot, .size = 1 + i % 7});
}

void do_drain(const struct step *step)
{
    struct step receive = {.end = step->end, .slot = step->slot, .size = MAX_SIZE, .wait = true};
    /* Stops early where a reset has cut the stream short. */
    for (uint64_t before = 0, unread; (unread = model_unread(&world->model, step->end)) != before;
         before = unread)
        if (unread > 0)
            do_recv(&receive);
}

/* Makes the connection busy without draining it, so promotion can find a backlog or stop early. */
void do_chatter(const struct step *step)
{
    for (unsigned turn = 0; turn < step->size; turn++) {
        unsigned from = (step->end + turn) % 2;
        if (world->model.sides[0].closed || world->model.sides[1].closed)
            return;
        do_send(&(struct step){.end = from, .size = 3});
        do_recv(&(struct step){.end = !from, .size = 3, .wait = true});
    }
}

void do_fionread(const struct step *step)
{
    int count = -1;
    CHECK_OK(ioctl(world_fd(step), FIONREAD, &count));
    model_saw_fionread(&world->model, step->end, count);
}

/* Waits for all bytes to arrive. From then on the model allows exactly one result. */
void do_settle(const struct step *step)
{
    const struct flow *flow = &world->model.sides[step->end].in;
    while (model_all_arrives(&world->model, step->end) && flow->arrived < flow->sent) {
        do_fionread(step);
        if (flow->arrived < flow->sent)
            sched_yield();
    }
}

struct sender {
    const struct step *step;
    pid_t reader;
    ssize_t result;
};

static void *send_in_thread(void *argument)
{
    struct sender *sender = argument;
    if (sender->step->wait)
        await_asleep(sender->reader);
    sender->result = or_errno(write(world_fd(sender->step), outgoing, sender->step->size));
    return NULL;
}

/* A blocking send in another thread races with its blocking receive, or wakes it. */
void do_concurrent(const struct step *step)
{
    struct model *model = &world->model;
    unsigned reader = !step->end;
    if (step->size == 0 || model->sides[reader].closed || model->sides[reader].in.finished)
        return;
    do_drain(&(struct step){.end = reader});
    world_set_nonblocking(0, false);
    world_set_nonblocking(1, false);
    struct stream stream = world_outbound(step->end);
    stream_fill(&stream, outgoing, step->size);

    uint64_t before = path_fast_sent(world_fd(step));
    struct sender sender = {step, gettid(), 0};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, send_in_thread, &sender), 0);
    stream_read(&stream, world->holders[reader].fds[0], step->size);
    CHECK_EQ(pthread_join(thread, NULL), 0);

    CHECK_EQ(sender.result, step->size);
    model_saw_send(model, step->end, step->size, sender.result);
    model_saw_receive(model, reader, step->size, 0, true, step->size);
    count_send(sender.result, fast_sent_since(world_fd(step), before));
}

/* Never generated. It loses a byte on purpose, to show that the checks would notice. */
void do_steal(const struct step *step)
{
    if (model_unread(&world->model, step->end) > 0) {
        world_set_nonblocking(step->end, false);
        CHECK_EQ(read(world_fd(step), incoming, 1), 1);
    }
}

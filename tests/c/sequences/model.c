#include "model.h"

#include <poll.h>
#include <sys/param.h>
#include <sys/socket.h>

#include "support/check.h"
#include "support/path.h"

/* Default buffers hold this much, however it is cut up, without the reader's help. */
enum { SURE_CAPACITY = 24 * 1024, LEAST_LOAD_OF_A_SEND = 64 };

#define INBOUND (&model->sides[end].in)
#define OUTBOUND (&model->sides[!end].in)

uint64_t model_unread(const struct model *model, unsigned end)
{
    return INBOUND->sent - INBOUND->received;
}

bool model_send_returns(const struct model *model, unsigned end, size_t size)
{
    return OUTBOUND->finished || OUTBOUND->load + size <= SURE_CAPACITY;
}

bool model_has_room_now(const struct model *model, unsigned end, size_t size)
{
    /* As between hosts, the room that a reader makes takes time to reach the writer. */
    bool may_lag = path_is_promoted_rdma() && OUTBOUND->has_been_crowded;
    return !model->may_be_reset && !may_lag && model_send_returns(model, end, size);
}

bool model_receive_returns(const struct model *model, unsigned end)
{
    return model_unread(model, end) > 0 || INBOUND->finished;
}

bool model_all_arrives(const struct model *model, unsigned end)
{
    return !model->may_be_reset && INBOUND->load <= SURE_CAPACITY;
}

bool model_epoll_returns(const struct model *model, unsigned end)
{
    const struct watch *watch = &model->sides[end].watch;
    if (watch->trigger == UNWATCHED || watch->trigger == SPENT)
        return false;
    /* Unread older bytes can keep the window closed, so the new bytes cause no epoll edge yet. */
    if (watch->reported > INBOUND->received && !model_all_arrives(model, end))
        return false;
    if (INBOUND->finished && !watch->finish_reported)
        return true;
    return !model->may_be_reset && INBOUND->sent > MAX(watch->reported, INBOUND->received);
}

static bool is_reset_error(ssize_t result)
{
    return result == -ECONNRESET || result == -EPIPE;
}

void model_saw_send(struct model *model, unsigned end, size_t size, ssize_t result)
{
    struct flow *flow = OUTBOUND;
    model->may_be_reset |= model->sides[!end].closed && result > 0;
    /* Even a send that succeeds in part can swallow the pending error. */
    model->sides[end].may_have_taken_error |= model->may_be_reset;
    if (model->may_be_reset && is_reset_error(result))
        return;
    if (flow->finished) {
        if (size > 0 || result != 0)
            CHECK_EQ(result, -EPIPE);
        return;
    }
    if (model_has_room_now(model, end, size))
        CHECK_EQ(result, size);
    flow->has_been_crowded |= !model_send_returns(model, end, size);
    if (result == -EAGAIN)
        return;
    CHECK_GE(result, size > 0);
    CHECK_LE(result, size);
    flow->sent += result;
    flow->load += result ? MAX(result, LEAST_LOAD_OF_A_SEND) : 0;
}

static void saw_end_of_file(struct model *model, unsigned end)
{
    struct flow *flow = INBOUND;
    CHECK(flow->finished);
    CHECK_EQ(flow->received, flow->arrived);
    /* A stream that was cut short must not look complete. */
    if (!model->sides[end].may_have_taken_error)
        CHECK_EQ(flow->received, flow->sent);
    flow->finish_arrived = true;
}

static void saw_bytes(struct model *model, unsigned end, size_t size, int flags, size_t count)
{
    struct flow *flow = INBOUND;
    CHECK_LE(count, MIN(size, model_unread(model, end)));
    CHECK_GE(count, MIN(size, flow->arrived - flow->received));
    flow->arrived = MAX(flow->arrived, flow->received + count);
    if (!(flags & MSG_PEEK))
        flow->received += count;
    if (flow->received == flow->sent)
        flow->load = 0;
}

void model_saw_receive(struct model *model, unsigned end, size_t size, int flags, bool blocking,
                       ssize_t result)
{
    struct flow *flow = INBOUND;
    if (result > 0) {
        if (blocking && (flags & MSG_WAITALL) && !model->may_be_reset)
            CHECK_EQ(result, MIN(size, model_unread(model, end)));
        saw_bytes(model, end, size, flags, result);
    } else if (result == 0) {
        if (size > 0)
            saw_end_of_file(model, end);
    } else if (model->may_be_reset && is_reset_error(result)) {
        CHECK_EQ(flow->received, flow->arrived);
        model->sides[end].may_have_taken_error = true;
    } else {
        CHECK_EQ(result, -EAGAIN);
        CHECK(!blocking);
        CHECK_EQ(flow->received, flow->arrived);
        CHECK(!flow->finish_arrived);
        /* Bytes that are still in flight will cause an epoll edge when they arrive. */
        model->sides[end].watch.reported = MIN(model->sides[end].watch.reported, flow->received);
    }
}

/* Bytes that only the library has shown reach such a call later, as after a lost packet. */
void model_saw_unseen_receive(struct model *model, unsigned end, size_t size, bool blocking,
                              ssize_t result)
{
    struct flow *flow = INBOUND;
    uint64_t arrived = flow->arrived;
    struct watch watch = model->sides[end].watch;
    if (path_expected() != PATH_TCP && result != 0)
        flow->arrived = flow->received;
    model_saw_receive(model, end, size, 0, blocking, result);
    if (!is_reset_error(result))
        flow->arrived = MAX(flow->arrived, arrived);
    if (flow->arrived > flow->received)
        model->sides[end].watch = watch;
}

void model_saw_shutdown(struct model *model, unsigned end, int result)
{
    bool may_be_over = model->may_be_reset || (INBOUND->finished && OUTBOUND->finished);
    if (!(may_be_over && result == -ENOTCONN))
        CHECK_EQ(result, 0);
    OUTBOUND->finished = true;
}

void model_saw_fionread(struct model *model, unsigned end, int count)
{
    struct flow *flow = INBOUND;
    CHECK_GE(count, flow->arrived - flow->received);
    CHECK_LE(count, model_unread(model, end));
    flow->arrived = flow->received + count;
}

void model_saw_poll(struct model *model, unsigned end, unsigned asked, unsigned events)
{
    struct flow *flow = INBOUND;
    unsigned required = 0, allowed = 0;
    if (flow->arrived > flow->received)
        required |= POLLIN;
    if (flow->finish_arrived)
        required |= asked;
    if (model_unread(model, end) > 0)
        allowed |= POLLIN;
    if (flow->finished)
        allowed |= asked | (OUTBOUND->finished ? POLLHUP : 0);
    if (model->may_be_reset)
        allowed |= POLLHUP | POLLERR;
    if ((required & ~events) || (events & ~allowed))
        FAIL("events are %#x, must hold %#x and may hold %#x", events, required, allowed);

    if (model->may_be_reset)
        return;
    if (events & POLLRDHUP) {
        flow->arrived = flow->sent;
        flow->finish_arrived = true;
    } else if ((events & POLLIN) && model_unread(model, end) > 0) {
        flow->arrived = MAX(flow->arrived, flow->received + 1);
    }
}

void model_saw_epoll(struct model *model, unsigned end, unsigned events)
{
    struct flow *flow = INBOUND;
    struct watch *watch = &model->sides[end].watch;
    if (watch->trigger == UNWATCHED || watch->trigger == SPENT) {
        CHECK_EQ(events, 0);
        return;
    }
    bool due = flow->arrived > MAX(watch->reported, flow->received) ||
               (flow->finish_arrived && !watch->finish_reported);
    if (events || due)
        model_saw_poll(model, end, POLLIN | POLLRDHUP, events);
    if (events && watch->trigger == ONE_SHOT)
        watch->trigger = SPENT;
    if (events && watch->trigger == EDGE)
        *watch = (struct watch){EDGE, flow->sent, flow->finished};
}

void model_watch(struct model *model, unsigned end, enum trigger trigger)
{
    model->sides[end].watch = (struct watch){.trigger = trigger};
}

void model_close(struct model *model, unsigned end)
{
    model->sides[end].closed = true;
    model->may_be_reset |= model_unread(model, end) > 0;
    OUTBOUND->finished = true;
}

void model_vanish(struct model *model, unsigned end)
{
    model_close(model, end);
    model->sides[end].has_vanished = true;
}

/* Unread bytes now have to reach the kernel socket, and so to arrive once more. */
void model_hand_over(struct model *model, unsigned end)
{
    INBOUND->arrived = INBOUND->received;
    INBOUND->finish_arrived = false;
}

/* What TCP guarantees about one connection, given the calls made on it so far. It does no I/O.
 *
 * Bytes and the end of a stream take time to arrive. The model therefore keeps bounds: what may
 * have arrived (all that was sent), and what must have (all that a call has already shown). The
 * `model_saw_` functions check a result against those bounds, and then tighten them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* One direction. received <= arrived <= sent. */
struct flow {
    uint64_t sent, arrived, received;
    uint64_t load; /* buffer space used since the flow was last empty */
    bool has_been_crowded; /* a send has gone beyond what buffers are sure to hold */
    bool finished, finish_arrived;
};

enum trigger { UNWATCHED, LEVEL, EDGE, ONE_SHOT, SPENT };

/* An end's epoll entry, for EPOLLIN and EPOLLRDHUP. */
struct watch {
    enum trigger trigger;
    uint64_t reported; /* bytes past this offset are sure to make a new edge */
    bool finish_reported;
};

struct side {
    struct flow in;
    struct watch watch;
    bool closed;
    bool has_vanished; /* by a kill, or a close that the library did not see */
    bool may_have_taken_error;
};

struct model {
    struct side sides[2];
    bool may_be_reset; /* bytes were sent to a closed end */
};

uint64_t model_unread(const struct model *model, unsigned end);

/* Whether a non-blocking send is sure to be taken whole. */
bool model_has_room_now(const struct model *model, unsigned end, size_t size);

/* Whether a blocking call is sure to return without help from the other end. */
bool model_send_returns(const struct model *model, unsigned end, size_t size);
bool model_receive_returns(const struct model *model, unsigned end);
bool model_all_arrives(const struct model *model, unsigned end);
bool model_epoll_returns(const struct model *model, unsigned end);

/* `result` is a count, or minus the errno. */
void model_saw_send(struct model *model, unsigned end, size_t size, ssize_t result);
void model_saw_receive(struct model *model, unsigned end, size_t size, int flags, bool blocking,
                       ssize_t result);
void model_saw_unseen_receive(struct model *model, unsigned end, size_t size, bool blocking,
                              ssize_t result);
void model_saw_shutdown(struct model *model, unsigned end, int result);
void model_saw_fionread(struct model *model, unsigned end, int count);

/* `events` are poll's bits. `asked` holds POLLIN, and POLLRDHUP if the call can report it. */
void model_saw_poll(struct model *model, unsigned end, unsigned asked, unsigned events);
void model_saw_epoll(struct model *model, unsigned end, unsigned events);

void model_watch(struct model *model, unsigned end, enum trigger trigger);
void model_close(struct model *model, unsigned end);
void model_vanish(struct model *model, unsigned end);
void model_hand_over(struct model *model, unsigned end);

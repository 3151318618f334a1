/* SCM_RIGHTS. */
#include "successor.h"

struct envelope {
    char byte;
    struct iovec vector;
    struct mmsghdr message;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct msghdr *envelope_around(struct envelope *envelope, int fd)
{
    *envelope = (struct envelope){.vector = {&envelope->byte, 1}};
    struct msghdr *header = &envelope->message.msg_hdr;
    *header = (struct msghdr){
        .msg_iov = &envelope->vector, .msg_iovlen = 1,
        .msg_control = envelope->control, .msg_controllen = sizeof envelope->control,
    };
    struct cmsghdr *rights = CMSG_FIRSTHDR(header);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    return header;
}

static void send_descriptor(int channel, int fd)
{
    struct envelope envelope;
    CHECK_EQ(sendmsg(channel, envelope_around(&envelope, fd), 0), 1);
}

static void send_descriptor_in_a_batch(int channel, int fd)
{
    struct envelope envelope;
    envelope_around(&envelope, fd);
    CHECK_EQ(sendmmsg(channel, &envelope.message, 1, 0), 1);
}

static int receive_descriptor(int channel)
{
    struct envelope envelope;
    struct msghdr *header = envelope_around(&envelope, -1);
    CHECK_EQ(recvmsg(channel, header, 0), 1);
    CHECK(CMSG_FIRSTHDR(header));
    int fd;
    memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(header)), sizeof fd);
    return fd;
}

static int channels[2];

static void open_channels(void)
{
    CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channels));
}

static void check_passed_to_itself(void (*pass)(int channel, int fd), bool keep_original)
{
    struct pair pair = pair_with_unread();
    int original = pair.server.fd;
    open_channels();
    pass(channels[0], original);
    if (!keep_original)
        CHECK_OK(close(original));
    int copy = receive_descriptor(channels[1]);
    for (int turn = 0; turn < 6; turn++) {
        pair.server.fd = keep_original && turn % 2 ? original : copy;
        end_receive(&pair.server, 10);
        end_send(&pair.server, 10);
    }
    pair_drain(&pair);
    ping_pong(&pair, BUSY_ROUNDS);
    pair.server.fd = copy;
    finish_on_any_path(&pair);
}

CASE(passed_descriptor_outlives_the_original)
{
    check_passed_to_itself(send_descriptor, false);
}

CASE(passed_descriptor_shares_the_stream_with_the_original)
{
    check_passed_to_itself(send_descriptor, true);
}

CASE(descriptor_passed_by_sendmmsg_shares_the_stream)
{
    check_passed_to_itself(send_descriptor_in_a_batch, true);
}

static void pass_on_and_exit(struct end *end)
{
    send_descriptor(channels[0], end->fd);
    CHECK_EQ(write(channels[0], end, sizeof *end), sizeof *end);
}

static void check_passed_to_another_process(bool then_exec_without_the_library)
{
    open_channels();
    pid_t receiver = CHECK_OK(fork());
    if (receiver == 0) {
        int fd = receive_descriptor(channels[1]);
        struct end end;
        CHECK_EQ(read(channels[1], &end, sizeof end), sizeof end);
        end.fd = fd;
        if (then_exec_without_the_library) {
            stop_preloading();
            char **argv = successor_command(&end, fd, fd, UNREAD)->argv;
            CHECK_OK(execv(argv[0], argv));
        }
        successor_play(&end, UNREAD);
        exit(EXIT_SUCCESS);
    }
    check_succession(pass_on_and_exit);
    await_success(receiver);
}

CASE(descriptor_passed_to_another_process_outlives_the_sender)
{
    check_passed_to_another_process(false);
}

CASE(descriptor_is_passed_on_to_a_program_without_the_library)
{
    check_passed_to_another_process(true);
}

CASE(passing_another_descriptor_leaves_the_socket_fast)
{
    struct pair pair = pair_with_unread();
    open_channels();
    send_descriptor(channels[0], STDERR_FILENO);
    CHECK_OK(close(receive_descriptor(channels[1])));
    finish_fast(&pair);
}

/* Promotion disturbs neither a program that uses RDMA itself, nor one that needs to have no other thread. */
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <threads.h>

#include "promotion.h"

struct own_connection {
    struct rdma_cm_id *listener, *ends[2];
    int numbers[2];
};

static struct rdma_cm_id *own_endpoint(const char *port, int flags)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *info;
    struct ibv_qp_init_attr queues = {.cap = {2, 2, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    CHECK_EQ(rdma_getaddrinfo(getenv("TEST_ADDRESS"), port, &hints, &info), 0);
    CHECK_OK(rdma_create_ep(&id, info, NULL, &queues));
    rdma_freeaddrinfo(info);
    return id;
}

static void *accept_own(void *argument)
{
    struct own_connection *own = argument;
    CHECK_OK(rdma_get_request(own->listener, &own->ends[1]));
    CHECK_OK(rdma_accept(own->ends[1], NULL));
    return NULL;
}

static void connect_own(struct own_connection *own)
{
    char port[8];
    pthread_t thread;
    own->listener = own_endpoint("0", RAI_PASSIVE);
    CHECK_OK(rdma_listen(own->listener, 1));
    snprintf(port, sizeof port, "%u", ntohs(rdma_get_src_port(own->listener)));
    CHECK_EQ(pthread_create(&thread, NULL, accept_own, own), 0);
    own->ends[0] = own_endpoint(port, 0);
    CHECK_OK(rdma_connect(own->ends[0], NULL));
    CHECK_EQ(pthread_join(thread, NULL), 0);
    own->numbers[0] = own->ends[0]->verbs->cmd_fd;
    own->numbers[1] = own->ends[0]->verbs->async_fd;
}

static void check_own(struct own_connection *own)
{
    static char sent[] = "own", received[sizeof sent];
    struct ibv_mr *from = rdma_reg_msgs(own->ends[0], sent, sizeof sent);
    struct ibv_mr *to = rdma_reg_msgs(own->ends[1], memset(received, 0, sizeof received), sizeof sent);
    struct ibv_wc done;
    CHECK(from && to);
    CHECK_OK(rdma_post_recv(own->ends[1], NULL, received, sizeof received, to));
    CHECK_OK(rdma_post_send(own->ends[0], NULL, sent, sizeof sent, from, 0));
    CHECK_EQ(rdma_get_send_comp(own->ends[0], &done), 1);
    CHECK_EQ(rdma_get_recv_comp(own->ends[1], &done), 1);
    CHECK(done.status == IBV_WC_SUCCESS && strcmp(sent, received) == 0);

    CHECK_EQ(own->ends[0]->verbs->cmd_fd, own->numbers[0]);
    CHECK_EQ(own->ends[0]->verbs->async_fd, own->numbers[1]);
    CHECK_LT(own->numbers[1], 64);
    struct pollfd events = {own->numbers[1], POLLIN, 0};
    CHECK_OK(poll(&events, 1, 0));
    CHECK_EQ(events.revents & POLLNVAL, 0);
    pid_t child = CHECK_OK(fork());
    if (child == 0)
        _exit(fcntl(own->numbers[0], F_GETFD) < 0 || fcntl(own->numbers[1], F_GETFD) < 0);
    await_success(child);
}

CASE(own_rdma_that_came_first_is_left_alone)
{
    struct own_connection own;
    connect_own(&own);
    struct pair pair = pair_fast();
    check_own(&own);
    pair_warm_up(&pair);
}

CASE(own_rdma_that_comes_later_is_left_alone)
{
    struct own_connection own;
    struct pair pair = pair_fast();
    connect_own(&own);
    check_own(&own);
    pair_warm_up(&pair);
    pair_close(&pair);
    check_own(&own);
}

static long count_threads(void)
{
    struct stat folder;
    CHECK_OK(stat("/proc/self/task", &folder));
    return folder.st_nlink - 2;
}

CASE(a_new_user_namespace_is_possible_beside_a_link)
{
    struct pair pair = pair_fast();
    pair_leave_unread(&pair, 100);
    CHECK_OK(unshare(CLONE_NEWUSER));
    CHECK_EQ(count_threads(), 1);
    pair_drain(&pair);
    pair_exchange(&pair, 300, 100);
}

CASE(a_connection_returns_to_rdma_after_each_change_of_user)
{
    struct pair pair = pair_fast();
    for (gid_t group = 1; group < 7; group++) {
        CHECK_OK(setgid(group));
        pair_warm_up(&pair);
    }
}

/* Python warns of a fork beside other threads. */
CASE(a_fork_finds_no_thread_of_ours)
{
    struct pair pair = pair_fast();
    fork_briefly();
    CHECK_EQ(count_threads(), 1);
    pair_warm_up(&pair);
}

static void *promote(void *unused)
{
    pair_fast();
    return unused;
}

static void *promote_and_cancel(void *main_thread)
{
    pair_fast();
    CHECK_EQ(pthread_cancel((pthread_t)main_thread), 0);
    return NULL;
}

TAGGED_CASE(a_process_with_an_idle_link_ends_with_its_last_thread, "regression")
{
    enum { BY_PTHREAD_EXIT, BY_THRD_EXIT, BY_CANCELLATION, WAYS };
    for (int way = 0; way < WAYS; way++) {
        pid_t child = CHECK_OK(fork());
        if (child == 0) {
            pthread_t thread;
            void *(*body)(void *) = way == BY_CANCELLATION ? promote_and_cancel : promote;
            CHECK_EQ(pthread_create(&thread, NULL, body, (void *)pthread_self()), 0);
            if (way == BY_PTHREAD_EXIT)
                pthread_exit(NULL);
            if (way == BY_THRD_EXIT)
                thrd_exit(0);
            for (;;)
                pause();
        }
        await_success(child);
    }
}

CASE(the_right_to_lock_memory_counts_as_no_limit)
{
    CHECK_OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){65536, 65536}));
    pair_fast();
}

static int count_open_devices(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        char target[64] = "";
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0)
            count += strstr(target, "/uverbs") != NULL;
    }
    CHECK_OK(closedir(folder));
    return count;
}

/* one_device: on a host that has several. */
ROLE(one_device)
{
    struct pair pair = pair_fast();
    CHECK_EQ(count_open_devices(), 1);
    pair_close(&pair);
    while (count_open_devices() != 0)
        usleep(50000);
}

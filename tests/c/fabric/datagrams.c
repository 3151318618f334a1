/* A datagram rsocket drops bad packets, over UDP and over RDMA, and receives the next good one. */
#include <rdma/rsocket.h>

#include "rogue.h"

enum { UDP_HEADER = 16, LARGEST_MTU = 4096 };

struct sender {
    struct rdma_cm_id *id;
    struct ibv_ah *handle;
    struct ibv_mr *region;
    uint8_t packet[LARGEST_MTU];
};

static void open_sender(struct sender *sender, struct address *address)
{
    CHECK_OK(rdma_create_id(NULL, &sender->id, NULL, RDMA_PS_UDP));
    struct rdma_cm_id *id = sender->id;
    CHECK_OK(rdma_resolve_addr(id, NULL, SOCKADDR(address), 20000));
    struct ibv_qp_init_attr attributes = {.cap = {4, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD};
    CHECK_OK(rdma_create_qp(id, NULL, &attributes));
    CHECK(sender->region = ibv_reg_mr(id->pd, sender->packet, sizeof sender->packet, 0));
    struct ibv_ah_attr route = {.grh = {.dgid = id->route.addr.addr.ibaddr.dgid, .hop_limit = 64},
                                .is_global = 1,
                                .port_num = id->port_num};
    for (union ibv_gid gid;; route.grh.sgid_index++) {
        CHECK_EQ(ibv_query_gid(id->verbs, id->port_num, route.grh.sgid_index, &gid), 0);
        if (!memcmp(&gid, &id->route.addr.addr.ibaddr.sgid, sizeof gid))
            break;
    }
    CHECK(sender->handle = ibv_create_ah(id->pd, &route));
}

static void send_packet(struct sender *sender, uint32_t queue_pair, uint8_t version,
                        uint8_t header, uint32_t length)
{
    sender->packet[0] = version;
    sender->packet[1] = header;
    struct ibv_sge piece = {(uintptr_t)sender->packet, length, sender->region->lkey};
    struct ibv_send_wr request = {.sg_list = &piece,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_SEND,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .wr.ud = {sender->handle, queue_pair, RDMA_UDP_QKEY}};
    CHECK_EQ(ibv_post_send(sender->id->qp, &request, &(struct ibv_send_wr *){0}), 0);
    struct ibv_wc completion;
    while (CHECK_OK(ibv_poll_cq(sender->id->send_cq, 1, &completion)) == 0)
        sched_yield();
    CHECK_EQ(completion.status, IBV_WC_SUCCESS);
}

TAGGED_CASE(bad_datagrams_are_dropped, "rogue")
{
    struct address address = test_address();
    int victim = CHECK_OK(rsocket(AF_INET, SOCK_DGRAM, 0));
    CHECK_OK(bind(victim, SOCKADDR(&address), address.length));
    CHECK_OK(getsockname(victim, SOCKADDR(&address), &address.length));
    int udp = CHECK_OK(socket(AF_INET, SOCK_DGRAM, 0));
    CHECK_OK(connect(udp, SOCKADDR(&address), address.length));

    uint8_t packet[LARGEST_MTU] = {0x55, 0x55, 0x55, 0x55, 4, 0, UDP_HEADER, 0, 0xff, 0, 0, 9};
    const size_t tag = 0, version = 4, operation = 5, header_length = 6, number = 8;
    const size_t fields[] = {tag, version, operation, header_length};
    for (size_t index = 0; index < COUNT(fields); index++) {
        packet[fields[index]] ^= 2;
        CHECK_OK(send(udp, packet, 100, 0));
        packet[fields[index]] ^= 2;
    }
    CHECK_OK(send(udp, packet, UDP_HEADER - 1, 0));
    CHECK_OK(send(udp, packet, 2049, 0));
    CHECK_OK(send(udp, packet, UDP_HEADER + 3, 0));
    CHECK_EQ(recv(victim, packet, sizeof packet, 0), 3);
    CHECK_EQ(recv(udp, packet, sizeof packet, 0), UDP_HEADER);

    static struct sender sender;
    uint32_t queue_pair;
    memcpy(&queue_pair, packet + number, sizeof queue_pair);
    queue_pair = ntohl(queue_pair);
    open_sender(&sender, &address);
    send_packet(&sender, queue_pair, 4, 8, 7);
    send_packet(&sender, queue_pair, 4, 24, 100);
    send_packet(&sender, queue_pair, 5, 8, 100);
    send_packet(&sender, queue_pair, 4, 8, LARGEST_MTU);
    send_packet(&sender, queue_pair, 4, 8, 8 + 5);
    CHECK_EQ(recv(victim, packet, sizeof packet, 0), 5);
    CHECK_EQ(path_info(victim).rdma_received, 5);
}

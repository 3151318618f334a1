/* Reads the traffic class of RoCE packets off the wire. */
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

#include "promotion.h"

enum { ROCE_PORT = 4791, WRITE_MIDDLE = 7, ECN_BITS = 3, SAMPLE = 50 };

/* classes ADDRESS: prints the class of the bulk data from there, and of that in the other direction. */
ROLE(classes)
{
    int tap = CHECK_OK(socket(AF_PACKET, SOCK_DGRAM, htons(ETH_P_ALL)));
    int classes[2], counts[2] = {0};
    while (counts[0] < SAMPLE || counts[1] < SAMPLE) {
        struct {
            struct iphdr ip;
            struct udphdr udp;
            uint8_t opcode;
        } packet = {0};
        CHECK_OK(recv(tap, &packet, sizeof packet, 0));
        if (packet.ip.version != 4 || packet.ip.protocol != IPPROTO_UDP ||
            packet.udp.dest != htons(ROCE_PORT) || packet.opcode != WRITE_MIDDLE)
            continue;
        int direction = packet.ip.saddr != inet_addr(arguments[0]);
        int class = packet.ip.tos & ~ECN_BITS;
        if (counts[direction]++ > 0)
            CHECK_EQ(class, classes[direction]);
        classes[direction] = class;
    }
    printf("%d %d\n", classes[0], classes[1]);
}

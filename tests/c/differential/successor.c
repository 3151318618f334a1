#include "successor.h"

static void play(struct end *input, struct end *output, size_t unread)
{
    end_send(output, MESSAGE);
    end_receive(input, unread + MESSAGE);
    end_send(output, MESSAGE);
}

void successor_play(struct end *end, size_t unread)
{
    play(end, end, unread);
}

ROLE(successor)
{
    uint64_t numbers[7];
    for (size_t i = 0; i < COUNT(numbers); i++)
        numbers[i] = strtoull(arguments[i], NULL, 10);
    struct end input = {.fd = numbers[0], .in = {numbers[1], numbers[2]}};
    struct end output = {.fd = numbers[3], .out = {numbers[4], numbers[5]}};
    play(&input, &output, numbers[6]);
}

struct command *successor_command(struct end *end, int input, int output, size_t unread)
{
    static struct command command;
    command = (struct command){.argv = {(char *)own_program(), "--role", "successor"}};
    const unsigned long long numbers[] = {
        input, end->in.key, end->in.offset, output, end->out.key, end->out.offset, unread,
    };
    size_t used =
        snprintf(command.line, sizeof command.line, "'%s' --role successor", own_program());
    for (size_t i = 0; i < COUNT(numbers); i++) {
        CHECK_LT(used + sizeof command.numbers[i], sizeof command.line);
        sprintf(command.numbers[i], "%llu", numbers[i]);
        command.argv[3 + i] = command.numbers[i];
        used += sprintf(command.line + used, " %llu", numbers[i]);
    }
    end->in.offset += unread + MESSAGE;
    end->out.offset += 2 * MESSAGE;
    return &command;
}

void successor_meet(struct end *peer)
{
    end_receive(peer, UNREAD + MESSAGE);
    end_send(peer, MESSAGE);
    end_receive(peer, MESSAGE);
    CHECK_CARRIED_UNTIL_RECALL(peer->fd, UNREAD);
}

void check_succession(void (*hand_over)(struct end *))
{
    struct remote remote = remote_start(hand_over);
    successor_meet(&remote.end);
    remote_finish(&remote);
}

void successor_resume(struct end *end)
{
    for (int round = 0; round < BUSY_ROUNDS / 2; round++) {
        end_send(end, MESSAGE);
        end_receive(end, MESSAGE);
    }
}

void check_succession_and_return(void (*hand_over)(struct end *))
{
    struct remote remote = remote_start(hand_over);
    successor_meet(&remote.end);
    for (int round = 0; round < BUSY_ROUNDS / 2; round++) {
        end_receive(&remote.end, MESSAGE);
        end_send(&remote.end, MESSAGE);
    }
    remote_finish(&remote);
}

void stop_preloading(void)
{
    CHECK_OK(unsetenv("LD_PRELOAD"));
}

#include "support/support.h"

CASE(unread_bytes_arrive)
{
    struct pair pair = pair_fast();
    pair_leave_unread(&pair, 1000);
    pair_warm_up(&pair);
}

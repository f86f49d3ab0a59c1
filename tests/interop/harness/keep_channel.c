// Preloaded, this leaves event channels open until the program exits.
//
// rping destroys its channel without stopping the thread that waits there. If that thread is between two waits, it
// exits with 255 although every ping succeeded. rdma-core fixed this in commit f3ae6534a, which Debian 12 lacks.
#include <rdma/rdma_cma.h>

void rdma_destroy_event_channel(struct rdma_event_channel *channel) {
    (void)channel;
}

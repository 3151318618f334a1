//! Moves the busy TCP connections of unmodified programs to RDMA or shared memory.

mod sys;

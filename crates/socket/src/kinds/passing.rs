//! What each kind does when its socket goes to another program, and may come back or be adopted there.

use super::kind::Kind;
use crate::common::marks::Mark;
use crate::common::{Context, NewProgram};

impl Kind {
    /// Whether the socket is a connection that can do without its fast path for a while.
    fn can_be_lent(&mut self, cx: &mut Context) -> bool {
        let Self::Tcp(connection) = self else { return false };
        connection.leave_rdma(cx);
        connection.can_suspend(cx) && {
            connection.refresh(cx);
            connection.can_suspend(cx)
        }
    }

    pub fn prepare_lending(&mut self, cx: &mut Context) {
        if let Self::Tcp(connection) = self {
            connection.prepare_leaving_rdma(cx);
        }
    }

    /// Returns to TCP before `program` starts with the socket. Returns false if that must be for good.
    pub fn begin_lending(&mut self, cx: &mut Context, program: &NewProgram) -> bool {
        if !self.can_be_lent(cx) {
            return false;
        }
        let (fd, is_connector) = (cx.fd(), cx.kernel.is_connector());
        cx.holders.before_program(fd, is_connector, program);
        if let Self::Tcp(connection) = self {
            connection.begin_suspension(cx);
        }
        true
    }

    /// Waits for the peer's recall. Returns false if the socket must be handed over for good after all.
    pub fn finish_lending(&mut self, cx: &mut Context) -> bool {
        let Self::Tcp(connection) = self else { return false };
        connection.finish_suspension(cx)
    }

    /// Comes before the hand-over for `SCM_RIGHTS`, and lets the receiver adopt the socket if that is safe.
    pub fn offer_in_message(&mut self, cx: &mut Context) {
        let (fd, is_connector) = (cx.fd(), cx.kernel.is_connector());
        // The receiver could not learn of a shutdown of the reading side.
        if self.can_be_lent(cx) && !cx.watchers.must_input_pass_kernel() {
            cx.holders.before_message(fd, is_connector);
        } else if matches!(self, Self::Tcp(_)) {
            Mark::Escaped.set(fd);
        }
    }

    /// For the last counted holder, as it lets go: tells a program that has adopted the socket that it may send fast.
    pub fn release_to_successor(&self, cx: &Context) {
        // The kernel goes on with another thread's send after the close.
        if !cx.kernel.sent().has_call_under_way() {
            cx.holders.release_to_successor(cx.fd());
        }
    }
}

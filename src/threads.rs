//! Calls that end a thread. Once the main one has gone, our own threads must not keep the process alive.

use libc::{c_int, pthread_t};
use socket::process::note_main_thread_ended;
use sys::real::{Symbol, symbols};
use sys::tasks;

export! {
    fn pthread_exit(result: usize) -> () {
        if tasks::is_main_thread() {
            note_main_thread_ended();
        }
        symbols::pthread_exit.call([result, 0, 0, 0, 0, 0, 0]);
    }

    // libc's own is just this call, which passes no hook there.
    fn thrd_exit(result: c_int) -> () {
        pthread_exit(result as usize)
    }

    fn pthread_cancel(thread: pthread_t) -> c_int {
        static NEXT: Symbol = Symbol::new("pthread_cancel\0");
        if tasks::is_main(thread) {
            note_main_thread_ended();
        }
        NEXT.call([thread as usize, 0, 0, 0, 0, 0, 0]) as c_int
    }
}

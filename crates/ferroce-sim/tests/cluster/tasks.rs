//! Turns, panics and aborts.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use super::*;

#[test]
fn tasks_run_by_time_and_then_by_age() {
    let (cluster, log) = (star(1, LINK, 1), Mutex::new(String::new()));
    let tick = |name, hours, count| {
        for _ in 0..count {
            cluster.sleep(hours * HOUR).unwrap();
            log.lock().unwrap().push(name);
        }
    };
    cluster.scope(|scope| {
        scope.spawn(|| tick('a', 2, 3));
        scope.spawn(|| cluster.scope(|inner| drop(inner.spawn(|| tick('b', 3, 2)))));
        tick('c', 1, 2);
    });
    assert_eq!((log.into_inner().unwrap().as_str(), cluster.now()), ("ccabaab", 6 * HOUR));
}

#[test]
fn a_panic_ends_the_other_tasks_and_goes_on() {
    let cluster = star(1, LINK, 1);
    let for_ever = || loop {
        _ = cluster.sleep(Duration::from_secs(1));
    };
    let fail = || {
        cluster.sleep(Duration::from_secs(10)).unwrap();
        panic!("on purpose")
    };
    let parts: [[&(dyn Fn() + Sync); 2]; 2] = [[&fail, &for_ever], [&for_ever, &fail]];
    for [task, body] in parts {
        let run = || {
            cluster.scope(|scope| {
                scope.spawn(|| cluster.scope(|inner| inner.spawn(for_ever).join()));
                scope.spawn(task);
                body();
            });
        };
        assert_eq!(catch_unwind(AssertUnwindSafe(run)).unwrap_err().downcast_ref(), Some(&"on purpose"));
    }
    assert_eq!(cluster.now(), Duration::from_secs(20));
}

#[test]
fn an_aborted_server_disconnects_its_client() -> Result<()> {
    let cluster = star(2, LINK, 1);
    let mut listener = on(&cluster, 1)?.listen("0.0.0.0:7471")?;
    cluster.scope(|scope| {
        let server = scope.spawn(|| listener.accept()?.recv().map(drop));
        let client = on(&cluster, 0)?.connect((cluster.address(1), 7471))?;
        assert!(!server.is_finished());
        server.abort();
        assert!(client.recv()?.is_none() && cluster.now() < Duration::from_micros(20), "{:?}", cluster.now());
        Ok(())
    })
}

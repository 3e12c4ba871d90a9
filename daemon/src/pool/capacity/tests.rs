use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, join_all, maybe_done};

use super::*;

const WAIT: Duration = Duration::from_secs(30);
const HOST: Space = Space { memory_mib: 2000, disk_mib: 1000 };

type Request = MaybeDone<BoxFuture<'static, Result<Room, NoRoom>>>;

struct Host {
    capacity: Arc<Capacity>,
    free: Arc<Mutex<Space>>,
}

/// With 1024 MiB of memory and 2000 of disk to give, and reserves of 200 and 256.
fn host(sandboxes: u32, queue: u32) -> Host {
    let config = config::Capacity {
        sandboxes,
        queue,
        memory_mib: Some(512),
        memory_overcommit: 2.0,
        memory_reserve_mib: Some(200),
        disk_overcommit: 2.0,
        ..Default::default()
    };
    let free = Arc::new(Mutex::new(HOST));
    let gauge = free.clone();
    Host { capacity: Capacity::new(&config, HOST, move || *gauge.lock()), free }
}

fn memory(memory_mib: u32) -> Size {
    Size { memory_mib, disk_mib: 1 }
}

impl Host {
    /// A request that has joined the queue.
    fn ask(&self, tenant: &'static str, size: Size) -> Request {
        let capacity = self.capacity.clone();
        let mut request =
            maybe_done(async move { capacity.admit(tenant, size, WAIT).await }.boxed());
        (&mut request).now_or_never();
        request
    }

    async fn refusal(&self, size: Size) -> Option<NoRoom> {
        self.capacity.admit("a", size, WAIT).await.err()
    }
}

fn answer(request: &mut Request) -> Option<Result<Room, NoRoom>> {
    (&mut *request).now_or_never()?;
    std::pin::Pin::new(request).take_output()
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_what_is_lacking() {
    let (host, disk) = (host(2, 8), |disk_mib| Size { memory_mib: 1, disk_mib });
    let ever = |field, wanted, total| Some(NoRoom::Ever { field, wanted, total });
    assert_eq!(host.refusal(memory(1025)).await, ever("memory_mib", 1025, 1024));
    assert_eq!(host.refusal(disk(2001)).await, ever("disk_mib", 2001, 2000));

    let _first = host.capacity.occupy(Size { memory_mib: 1000, disk_mib: 1000 });
    assert_eq!(host.refusal(memory(25)).await, Some(NoRoom::TimedOut(30, Lack::Memory)));
    assert_eq!(host.refusal(disk(1001)).await, Some(NoRoom::TimedOut(30, Lack::Disk)));
    let _second = host.capacity.admit("a", memory(24), Duration::ZERO).await.unwrap();
    assert_eq!(host.refusal(memory(1)).await, Some(NoRoom::TimedOut(30, Lack::Sandboxes)));
    host.free.lock().disk_mib = 255;
    assert_eq!(host.refusal(memory(1)).await, Some(NoRoom::DiskReserve(256)));
}

#[tokio::test(start_paused = true)]
async fn requests_wait_while_memory_is_short() {
    let host = host(8, 8);
    for (free, pressure) in
        [(99, Pressure::Critical), (199, Pressure::Below), (327, Pressure::Near)]
    {
        host.free.lock().memory_mib = free;
        assert_eq!(host.capacity.review(), pressure);
        assert_eq!(host.refusal(memory(1)).await, Some(NoRoom::TimedOut(30, Lack::Reserve)));
    }
    let mut request = host.ask("a", memory(1));
    host.free.lock().memory_mib = 328;
    assert_eq!(host.capacity.review(), Pressure::None);
    assert!(answer(&mut request).unwrap().is_ok());
    assert!(!host.capacity.has_spare());
}

#[tokio::test(start_paused = true)]
async fn tenants_take_turns() {
    let (host, order) = (host(1, 8), Mutex::new(String::new()));
    let holder = host.capacity.occupy(memory(1));
    let requests = ["a", "a", "a", "a", "b", "b", "c"].map(async |tenant| {
        let _room = host.capacity.admit(tenant, memory(1), WAIT).await.unwrap();
        order.lock().push_str(tenant);
    });
    tokio::join!(biased; join_all(requests), async { drop(holder) });
    assert_eq!(*order.lock(), "abcabaa");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_has_filled_the_queue_gives_a_place_to_another() {
    let host = host(1, 2);
    let _holder = host.capacity.occupy(memory(1));
    let mut requests = ["a", "a", "a", "b", "b"].map(|tenant| host.ask(tenant, memory(1)));
    let refused = |request: &mut Request| matches!(answer(request), Some(Err(NoRoom::QueueFull)));
    assert_eq!(requests.each_mut().map(refused), [false, true, true, false, true]);
}

#[tokio::test(start_paused = true)]
async fn small_requests_pass_a_large_one_only_as_far_as_it_can_spare() {
    let host = host(8, 8);
    let holder = host.capacity.occupy(memory(512));
    let mut large = host.ask("a", memory(768));
    let _passer = answer(&mut host.ask("b", memory(256))).unwrap().unwrap();
    let refusal = host.capacity.admit("b", memory(256), Duration::ZERO).await.err();
    assert_eq!(refusal, Some(NoRoom::TimedOut(0, Lack::Turn)));
    assert!(answer(&mut large).is_none());
    drop(holder);
    assert!(answer(&mut large).unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_dropped_passes_on_its_place_or_its_room() {
    let host = host(1, 8);
    let holder = host.capacity.occupy(memory(1));
    let [waiting, served, mut last] = ["a"; 3].map(|tenant| host.ask(tenant, memory(1)));
    drop((waiting, holder));
    assert!(answer(&mut last).is_none());
    drop(served);
    assert!(answer(&mut last).unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn adopted_sandboxes_count_in_full_beyond_a_lowered_limit() {
    let host = host(8, 8);
    let (first, _second) = (host.capacity.occupy(memory(1024)), host.capacity.occupy(memory(1024)));
    drop(first);
    assert_eq!(host.refusal(memory(1)).await, Some(NoRoom::TimedOut(30, Lack::Memory)));
}

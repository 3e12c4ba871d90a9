use super::*;

/// Asks a server that has `file`, and honours ranges. Gives the status, the range and the body.
fn fetch(file: &[u8], range: &str) -> (u16, String, Vec<u8>) {
    let mut request = headers(&[("range", range)]);
    let redactor = redactor("GET", &mut request);
    let asked = request["range"].to_str().unwrap().strip_prefix("bytes=").unwrap();
    let end = file.len() - 1;
    let (first, last) = match asked.split_once('-').unwrap() {
        ("", count) => (file.len().saturating_sub(count.parse().unwrap()), end),
        (first, last) => (first.parse().unwrap(), last.parse().unwrap_or(end).min(end)),
    };
    let given = format!("bytes {first}-{last}/{}", file.len());
    let response = answer(206, &[("content-range", &given)], chunks(&file[first..=last], 10_000));
    let (head, mut body) = redactor.response(response).unwrap().into_parts();
    let body = pieces(&mut body).unwrap().concat();
    assert_eq!(head.headers["content-length"], body.len().to_string());
    (head.status.as_u16(), head.headers["content-range"].to_str().unwrap().to_owned(), body)
}

#[test]
fn a_secret_cannot_be_read_in_small_ranges() {
    let file = format!("{0}[{NARROW_VALUE}]{0}", ".".repeat(60_000));
    let byte = |at: usize| fetch(file.as_bytes(), &format!("bytes={at}-{at}")).2;
    let read: Vec<_> = (60_000..60_018).flat_map(byte).collect();
    assert_eq!(read, b"[****************]");
}

#[test]
fn the_guest_gets_exactly_the_range_that_it_asked_for() {
    let file: Vec<_> = (0..120_000).map(|n: u32| (n % 251) as u8).collect();
    for (range, first, last) in [
        ("bytes=0-9", 0, 9),
        ("Bytes=60000-60001", 60_000, 60_001),
        ("bytes=119990-", 119_990, 119_999),
        ("bytes=119990-18446744073709551615", 119_990, 119_999),
        ("bytes=-5", 119_995, 119_999),
        ("bytes=-999999", 0, 119_999),
    ] {
        let (status, given, body) = fetch(&file, range);
        assert_eq!((status, given), (206, format!("bytes {first}-{last}/120000")));
        assert!(body == file[first..=last], "{range}");
    }
    for range in ["bytes=120000-", "bytes=-0"] {
        assert_eq!(fetch(&file, range), (416, "bytes */120000".to_owned(), Vec::new()));
    }
}

#[test]
fn a_range_that_cannot_be_widened_is_dropped() {
    for (method, ranges, kept) in [
        ("GET", &["bytes=0-1,2-3"][..], false),
        ("GET", &["bytes=0-1", "bytes=2-3"], false),
        ("GET", &["bytes = 0-1"], false),
        ("GET", &["bytes=5-1"], false),
        ("POST", &["bytes=0-1"], false),
        ("GET", &["items=0-9"], true),
    ] {
        let mut request =
            headers(&ranges.iter().map(|range| ("range", *range)).collect::<Vec<_>>());
        redactor(method, &mut request);
        assert_eq!(request.contains_key("range"), kept, "{method} {ranges:?}");
    }
}

#[test]
fn a_whole_answer_passes_and_one_for_another_range_is_refused() {
    let redactor = redactor("GET", &mut headers(&[("range", "bytes=5-6")]));
    let mut whole = redactor.response(answer(200, &[], chunks(b"0123456789", 3))).unwrap();
    assert_eq!(pieces(whole.body_mut()).unwrap().concat(), b"0123456789");
    for range in ["bytes 6-9/10", "bytes 0-4/10", "bytes 0-10/10", "bytes 9-0/*", ""] {
        let response = answer(206, &[("content-range", range)], chunks(b"x", 1));
        assert_eq!(redactor.response(response).err(), Some(Unreadable::Range), "{range}");
    }
}

#[test]
fn a_piece_that_was_asked_for_in_another_way_is_refused() {
    let redactor = redactor("GET", &mut headers(&[("x-ms-range", "bytes=0-3")]));
    let partial =
        |range| redactor.response(answer(206, &[("content-range", range)], chunks(b"x", 1)));
    assert_eq!(partial("bytes 0-3/40").err(), Some(Unreadable::Range));
    assert!(partial("items 0-9/40").is_ok());
}

//! The head of a request to a seen host, as `METHOD TARGET` and then header lines.

use blastwall_daemon::egress::fuzz::{check_head, check_head_strictly};
use blastwall_daemon::egress::policy::Host;
use hyper::http::request::Parts;
use hyper::{Request, Version};

use super::{Target, headers, split};

const HOST: &str = "api.example.com";

pub const HEAD: Target = Target {
    run,
    seeds: &[
        b"GET /v1/./a%2fb?x=1;_method=GET\nhost:API.example.com.:443\nconnection:keep-alive",
        b"POST https://api.example.com/a//b\ncookie:a=1\ncookie:b=2\ntransfer-encoding:chunked",
        b"GET /socket\nhost:api.example.com\nupgrade:websocket\nx_http_method:GET",
    ],
};

fn run(input: &[u8]) {
    let (line, lines) = split(input, b"\n");
    let (method, target) = split(line, b" ");
    for version in [Version::HTTP_10, Version::HTTP_11, Version::HTTP_2] {
        let built = Request::builder().method(method).uri(target).version(version).body(());
        let Ok(request) = built else { return };
        let mut head = request.into_parts().0;
        head.headers = headers(lines);
        let Some(judged) = judge(&mut head) else { continue };
        assert_eq!((head.uri.path(), head.uri.authority()), (judged.as_str(), None));
        assert_eq!(head.headers.get_all("host").iter().count(), 1);
        assert_eq!(judge(&mut head), Some(judged), "what is forwarded reads differently");
    }
}

fn judge(head: &mut Parts) -> Option<String> {
    check_head(head, &Host::parse(HOST).unwrap()).ok()?;
    Some(check_head_strictly(head, 443, false).ok()?.as_str().to_owned())
}

//! Checks on a request's head, which leave it in the one form that is judged and forwarded: a path
//! for its target, and a single `Host`.

use hyper::header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::http::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Method, Uri, Version};

use crate::egress::name::Host;
use crate::egress::policy::Path;

/// Frameworks take the method from these, and so would not do what a rule judged.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];
/// Likewise for the path.
const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

pub enum Fault {
    Malformed(String),
    OtherHost(Host),
    OtherPort(u16),
}

impl From<&str> for Fault {
    fn from(why: &str) -> Fault {
        Fault::Malformed(why.to_owned())
    }
}

/// What holds for every request.
pub fn check(head: &mut Parts, dialled: &Host) -> Result<(), Fault> {
    if head.method == Method::CONNECT {
        return Err("CONNECT would open a tunnel to a host that cannot be checked".into());
    }
    let headers = &mut head.headers;
    let lengths =
        [TRANSFER_ENCODING, CONTENT_LENGTH].map(|name| headers.get_all(name).iter().count());
    if matches!(lengths, [(1..), (1..)] | [_, (2..)]) {
        return Err("it gives its body's length twice".into());
    }
    if !headers.contains_key(HOST) {
        let implied = match head.version {
            Version::HTTP_10 => Some(dialled.to_string()),
            Version::HTTP_2 => head.uri.authority().map(Authority::to_string),
            _ => None,
        };
        headers.extend(implied.and_then(|host| host.try_into().ok()).map(|host| (HOST, host)));
    }
    let host = host(headers)?;
    for claim in [Some(&host), head.uri.authority()].into_iter().flatten() {
        let after_name = claim.as_str().strip_prefix(claim.host());
        if claim.as_str().contains('@') || (after_name != Some("") && claim.port().is_none()) {
            return Err("its host is more than a name and a port".into());
        }
        match Host::parse(claim.host()) {
            Ok(claimed) if claimed == *dialled => {}
            Ok(claimed) => return Err(Fault::OtherHost(claimed)),
            Err(_) => return Err("its host is not a host name".into()),
        }
    }
    if head.version == Version::HTTP_2 {
        join_cookies(headers);
    }
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    }
    Ok(())
}

pub fn host(headers: &HeaderMap) -> Result<Authority, &'static str> {
    let mut hosts = headers.get_all(HOST).iter();
    let (Some(host), None) = (hosts.next(), hosts.next()) else {
        return Err("it needs exactly one Host header");
    };
    Authority::try_from(host.as_bytes()).map_err(|_| "its Host header is not a host name")
}

/// HTTP/2 may split the header, and HTTP/1 may not (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

/// After a switch to HTTP/2, further requests would pass unseen. Clients carry on without it.
pub fn decline_h2c(headers: &mut HeaderMap) {
    if tokens(headers, UPGRADE).any(|protocol| protocol.contains("h2")) {
        headers.remove(UPGRADE);
        headers.remove("http2-settings");
        headers.remove(CONNECTION);
    }
}

/// What also holds where rules judge requests: a server must have no second way to read this one.
pub fn check_strictly(head: &mut Parts, port: u16, has_body: bool) -> Result<Path, Fault> {
    let (method, headers) = (head.method.as_str(), &head.headers);
    if method.bytes().any(|byte| byte.is_ascii_lowercase()) {
        return Err("its method is not in upper case".into());
    }
    refuse_echo(&head.method)?;
    if let Some(claimed) = host(headers)?.port_u16().filter(|claimed| *claimed != port) {
        return Err(Fault::OtherPort(claimed));
    }
    let is_websocket = tokens(headers, UPGRADE).eq(["websocket"]) && method == "GET" && !has_body;
    if headers.contains_key(UPGRADE) && !is_websocket {
        return Err("the only upgrade that can be judged is a GET for a WebSocket".into());
    }
    if headers.contains_key(TRANSFER_ENCODING)
        && !tokens(headers, TRANSFER_ENCODING).eq(["chunked"])
    {
        return Err("it has a Transfer-Encoding other than `chunked`".into());
    }
    let is_plain = |option: String| ["close", "keep-alive", "upgrade", "te"].contains(&&*option);
    if !tokens(headers, CONNECTION).all(is_plain) {
        return Err("its Connection header would have other headers removed on the way".into());
    }
    refuse_overrides(head)?;
    let path = Path::normalise(head.uri.path())?;
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    head.uri =
        format!("{}{query}", path.as_str()).try_into().map_err(|_| "its target is too long")?;
    Ok(path)
}

pub fn refuse_echo(method: &Method) -> Result<(), Fault> {
    if ["TRACE", "TRACK"].iter().any(|echo| method.as_str().eq_ignore_ascii_case(echo)) {
        return Err(Fault::Malformed(format!("{method} would send credentials back")));
    }
    Ok(())
}

fn refuse_overrides(head: &Parts) -> Result<(), Fault> {
    let differs = |method: &[u8]| !method.eq_ignore_ascii_case(head.method.as_str().as_bytes());
    for (name, value) in &head.headers {
        // CGI and its heirs turn all punctuation in a header's name into the same character.
        let spelt = name.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        if PATH_OVERRIDES.contains(&&*spelt)
            || (METHOD_OVERRIDES.contains(&&*spelt) && differs(value.as_bytes()))
        {
            return Err(Fault::Malformed(format!("`{name}` would make it another request")));
        }
    }
    // Some servers also split at `;`, and PHP reads `.method` as `_method`.
    let query = head.uri.query().unwrap_or_default().replace(';', "&");
    let overrides = url::form_urlencoded::parse(query.as_bytes()).any(|(key, value)| {
        let key = key.trim().to_ascii_lowercase();
        (["_method", ".method"].contains(&&*key) || METHOD_OVERRIDES.contains(&&*key))
            && differs(value.as_bytes())
    });
    if overrides {
        return Err("its query names another method".into());
    }
    Ok(())
}

/// The members of a list header, in lower case.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    let members = headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    members.map(|member| String::from_utf8_lossy(member.trim_ascii()).to_ascii_lowercase())
}

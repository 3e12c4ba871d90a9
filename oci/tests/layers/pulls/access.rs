use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use blastwall_oci::{Credentials, Url};

use super::{Puller, assert_is_sample, sample};
use crate::fixture::refused;
use crate::mock::{Mock, Reply, Store};

/// `user:right`
const BASIC: &str = "Basic dXNlcjpyaWdodA==";

fn with_password(password: &str) -> Puller {
    let mut puller = Puller::new();
    puller.access.credentials =
        Some(Credentials { username: "user".into(), password: password.into() });
    puller
}

fn challenge(text: impl Into<String>) -> Reply {
    Reply::new(401, "").header("www-authenticate", text)
}

#[tokio::test]
async fn basic_credentials_are_checked_and_never_follow_a_redirect() {
    let storage = Mock::serving(Store::of(&sample())).await;
    let target = storage.host.clone();
    let mock = Mock::start(move |request| match request.authorization.as_deref() {
        Some(BASIC) => {
            Reply::new(307, "").header("location", format!("http://{target}{}", request.path))
        }
        _ => challenge(r#"Basic realm="a, Bearer realm=b""#),
    })
    .await;
    assert_is_sample(&with_password("right").pull(&mock).await.unwrap());
    assert_eq!(
        Vec::from_iter(storage.requests("").into_iter().map(|it| it.authorization)),
        [None, None, None, None]
    );
    refused!(with_password("wrong").pull(&mock).await, Unauthorized, "credentials", "wrong");
    refused!(Puller::new().pull(&mock).await, Unauthorized, "needs credentials");
    assert!(!format!("{:?}", with_password("right").access.credentials).contains("right"));
}

#[tokio::test]
async fn a_redirects_host_cannot_ask_for_the_credentials() {
    let storage = Mock::start(|_| challenge("Bearer realm=\"/token\"")).await;
    let target = format!("http://{}/blob", storage.host);
    let mock = Mock::start(move |_| Reply::new(302, "").header("location", &target)).await;
    refused!(with_password("right").pull(&mock).await, Unauthorized, &storage.host);
    assert_eq!((mock.requests("").len(), storage.requests("").len()), (1, 1));
}

#[tokio::test]
async fn tokens_are_fetched_and_renewed_with_or_without_credentials() {
    let valid = Arc::new(AtomicU32::new(0));
    let issued = Arc::clone(&valid);
    let tokens = Mock::start(move |request| match request.authorization.as_deref() {
        None => Reply::new(200, format!(r#"{{"token": "{issued:?}"}}"#)),
        Some(BASIC) => Reply::new(200, format!(r#"{{"access_token": "{issued:?}"}}"#)),
        Some(_) => Reply::new(401, ""),
    })
    .await;
    let store = Store::of(&sample());
    let offer =
        format!(r#"Basic realm="x", bearer Realm="http://{}/t",service="a,b""#, tokens.host);
    let mock = Mock::start(move |request| {
        if request.authorization != Some(format!("Bearer {valid:?}")) {
            return challenge(&offer);
        }
        // The token expires once the manifest is served.
        valid.fetch_add(request.path.contains("manifests").into(), Ordering::Relaxed);
        store.reply(request)
    })
    .await;
    assert_is_sample(&Puller::new().pull(&mock).await.unwrap());
    assert_eq!(tokens.requests("/t?service=a%2Cb&scope=repository%3Aapp%3Apull").len(), 2);
    assert_is_sample(&with_password("right").pull(&mock).await.unwrap());
    refused!(with_password("wrong").pull(&mock).await, Unauthorized, "credentials", "wrong");
}

#[tokio::test]
async fn no_address_is_contacted_before_it_is_vetted() {
    let inner = Mock::serving(Store::of(&sample())).await;
    let address = format!("http://{}/", inner.host);
    let mut puller = Puller::new();
    let forbidden = Url::parse(&address).unwrap().origin();
    puller.access.vet = Arc::new(move |url| {
        let verdict = if url.origin() == forbidden { Err("it is private".into()) } else { Ok(()) };
        Box::pin(async { verdict })
    });
    let realm = format!("Bearer realm=\"{address}\"");
    let by_realm = Mock::start(move |_| challenge(&realm)).await;
    let by_redirect = Mock::start(move |_| Reply::new(302, "").header("location", &address)).await;
    for mock in [&inner, &by_realm, &by_redirect] {
        refused!(puller.pull(mock).await, RefusedAddress, &inner.host, "it is private");
    }
    assert!(inner.requests("").is_empty());

    let circle = Mock::start(|_| Reply::new(302, "").header("location", "/again")).await;
    refused!(puller.pull(&circle).await, Registry, "more than 10 times");
    let other = Mock::start(|_| Reply::new(302, "").header("location", "data:,x")).await;
    refused!(puller.pull(&other).await, RefusedAddress, "scheme data");
}

#[tokio::test]
async fn https_is_the_default() {
    let (mock, mut puller) = (Mock::serving(Store::default()).await, Puller::new());
    puller.access.plain_http = false;
    puller.access.vet =
        Arc::new(|url| Box::pin(async move { Err(format!("asked for {}", url.scheme())) }));
    refused!(puller.pull(&mock).await, RefusedAddress, "asked for https");
}

//! WebSockets. They are upgraded from the REST client's own connections, so they share its key,
//! trust and proxy settings.

use reqwest::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use reqwest::{Method, Upgraded, Version};
use serde::Serialize;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::{ANSWER_LIMIT, ApiError, Client};

pub type Socket = WebSocketStream<Upgraded>;

impl Client {
    /// One attempt.
    pub async fn socket(&self, route: &str) -> Result<Socket, ApiError> {
        let key = generate_key();
        let request = self
            .request(Method::GET, route)
            .version(Version::HTTP_11)
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, &key);
        let answer = tokio::time::timeout(ANSWER_LIMIT, self.send(request)).await;
        let answer = answer.map_err(|_| ApiError::Cut("it did not answer".into()))??;
        let accepted = answer.headers().get(SEC_WEBSOCKET_ACCEPT);
        if accepted.is_none_or(|accepted| *accepted != derive_accept_key(key.as_bytes())) {
            return Err(ApiError::Foreign(answer.status().as_u16()));
        }
        let stream = answer.upgrade().await.map_err(ApiError::cut)?;
        let config = WebSocketConfig::default().read_buffer_size(32 << 10);
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::Cut(error.to_string())
    }
}

pub fn text_message(value: &impl Serialize) -> Message {
    Message::text(serde_json::to_string(value).unwrap_or_default())
}

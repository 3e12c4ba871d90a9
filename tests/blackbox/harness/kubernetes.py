"""A real Kubernetes API server, with no kubelet and no controllers."""

import json
import secrets
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

from . import tier
from .servers import Server, program

URL = "https://127.0.0.1:6443"


class Etcd(Server):
    def start(self):
        def answers():
            with socket.create_connection(("127.0.0.1", 2379)):
                return True

        url = "http://127.0.0.1:2379"
        urls = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        self.launch(
            program("etcd"), *urls, "--listen-peer-urls=http://127.0.0.1:2380", answers=answers
        )


class ApiServer(Server):
    def start(self):
        self._token = secrets.token_hex(16)
        (self.home / "tokens").write_text(f"{self._token},tests,tests,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", self.home / "key"], check=True)
        self.launch(
            program("kube-apiserver"),
            *["--etcd-servers=http://127.0.0.1:2379", "--cert-dir=.", "--token-auth-file=tokens"],
            *["--bind-address=127.0.0.1", "--advertise-address=192.0.2.1", "--allow-privileged"],
            *["--service-account-key-file=key", "--service-account-signing-key-file=key"],
            *[f"--service-account-issuer={URL}", "--endpoint-reconciler-type=none"],
            answers=lambda: self.request("/api/v1/namespaces/default"),
        )

    def request(self, path, body=None):
        """A GET, or with a body a POST in which an unknown field is an error."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        url, data = f"{URL}{path}?fieldValidation=Strict", body and json.dumps(body).encode()
        trust = ssl.create_default_context(cafile=self.home / "apiserver.crt")
        try:
            with urllib.request.urlopen(
                urllib.request.Request(url, data, headers), context=trust
            ) as it:
                return json.load(it)
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from error

    def helm(self, *arguments):
        server = {"HELM_KUBEAPISERVER": URL, "HELM_KUBETOKEN": self._token}
        env = tier.environment(self.home, HELM_KUBECAFILE=self.home / "apiserver.crt", **server)
        argv = [program("helm"), *map(str, arguments)]
        return subprocess.run(argv, env=env, capture_output=True, text=True)

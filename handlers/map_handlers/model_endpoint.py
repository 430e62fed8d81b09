"""An HTTP endpoint that serves a model. Calls block, so make them on a thread."""

from typing import Annotated, Self, TypeVar

from msgspec import DecodeError, Meta, json

T = TypeVar("T")

Url = Annotated[str, Meta(pattern=r"^https?://[^/\s]+\S*$")]


class EndpointError(Exception):
    """Agents may read the message, so it holds neither the URL nor what the endpoint said."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ModelEndpoint:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        import httpx

        self._url = url
        self._client = httpx.Client(headers={"Authorization": f"Bearer {api_key}"} if api_key else {}, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def post(self, body: object, answer: type[T]) -> T:
        import httpx

        try:
            response = self._client.post(self._url, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EndpointError(f"the endpoint cannot be reached ({type(error).__name__})") from error
        if not response.is_success:
            raise EndpointError(f"the endpoint answered HTTP {response.status_code}", response.status_code)
        try:
            return json.decode(response.content, type=answer)
        except (DecodeError, UnicodeDecodeError) as error:
            raise EndpointError(f"the endpoint's answer has the wrong form: {error}") from None

"""What an error from s3fs means, in our words."""

import re
from collections.abc import Mapping
from typing import Any

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from tilestream._storage.redact import redact
from tilestream._storage.responses import RETRIED_STATUSES, THROTTLING_CODES, passing_fault
from tilestream._storage.retry import Stalled, Throttled, Transient, Unreachable
from tilestream.errors import AccessError, MissingError, StorageError

_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
_REJECTED = {"InvalidAccessKeyId", "InvalidClientTokenId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
_PASSING = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
}
_NOT_LOADED = (
    boto.CredentialRetrievalError,
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    boto.SSOError,
    boto.TokenRetrievalError,
)
_BROKEN_OFF = (
    boto.ConnectionError,
    boto.FlexibleChecksumError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
)


class Declined(StorageError):
    """An answer whose meaning depends on the request."""

    status = 0


class BadCredentials(AccessError):
    """A refusal that looking the credentials up again might cure."""


class NoSuchBucket(MissingError):
    """Unlike a missing object, this is never an answer."""


def translate(error: Exception, name: str, bucket: str, options: Mapping[str, Any]) -> Exception:
    if isinstance(error.__cause__, boto.ClientError):  # s3fs turned it into an OSError that says less
        error = error.__cause__
    if isinstance(error, boto.ClientError):
        return _from_response(error.response, name, bucket, options)
    detail = redact(str(error), options)
    if isinstance(error, boto.NoCredentialsError):
        return BadCredentials(
            f"{name}: no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or pass storage_options={'anon': True} for a public bucket"
        )
    if isinstance(error, _NOT_LOADED):
        return BadCredentials(f"{name}: the AWS credentials could not be loaded ({detail})")
    if isinstance(error, RuntimeError) and "still expired" in detail:
        return _expired(name, detail)
    reason = getattr(error, "kwargs", {}).get("error")
    if isinstance(error, boto.SSLError) and isinstance(reason, aiohttp.ClientConnectorCertificateError):
        return StorageError(f"{name}: the server's TLS certificate is not trusted; see AWS_CA_BUNDLE ({detail})")
    timed_out = isinstance(error, boto.ConnectTimeoutError)
    if timed_out or isinstance(reason, aiohttp.ClientConnectorError):
        endpoint = re.search(r"https?://[^/\s\"]+", detail)
        what = "timed out" if timed_out else redact(str(reason), options)
        return Unreachable(endpoint[0] if endpoint else "the endpoint", what, timed_out=timed_out)
    if isinstance(error, TimeoutError | boto.ReadTimeoutError):
        return Stalled()
    if isinstance(error, TypeError | ValueError | boto.ParamValidationError) or isinstance(reason, ValueError):
        return StorageError(f"{name}: s3fs does not accept the URL or storage_options ({detail})")
    if isinstance(error, _BROKEN_OFF):
        return Transient(f"the response was broken off, {type(error).__name__}")
    return StorageError(f"{name}: {type(error).__name__}: {detail}")


def _from_response(response: Mapping[str, Any], name: str, bucket: str, options: Mapping[str, Any]) -> Exception:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, message = (response.get("Error", {}).get(field) or "" for field in ("Code", "Message"))
    detail = redact(f"HTTP {status} {code}: {message}", options)
    retry_after = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("retry-after")
    if code in THROTTLING_CODES:
        return Throttled(detail, retry_after)
    if status in RETRIED_STATUSES or code in _PASSING:
        return passing_fault(status, detail, retry_after)
    if code in _EXPIRED or (status in (400, 403) and re.search(r"token.*expired", message)):
        return _expired(name, f"HTTP {status} {code}")
    if code in _REJECTED:  # without the server's message, which can quote them
        return BadCredentials(f"{name}: the AWS credentials were not accepted (HTTP {status} {code})")
    if code == "NoSuchBucket":
        return NoSuchBucket(f"{name}: the bucket {bucket!r} does not exist")
    if status == 404:
        return MissingError(f"{name} does not exist")
    if code == "AccessDenied" or status == 401:
        hint = "without the right to list the bucket, S3 also says this of an object that does not exist"
        return AccessError(f"{name}: access is forbidden ({detail}); {hint}")
    if status == 403:
        return AccessError(f"{name}: access is forbidden ({detail})")
    declined = Declined(f"{name}: the storage service refused the request ({detail})")
    declined.status = status
    return declined


def _expired(name: str, detail: str) -> Exception:
    return BadCredentials(f"{name}: the AWS credentials have expired; renew them or log in again ({detail})")

"""Tells the failures that another attempt may cure from those that it will not."""

import ssl

from redis import exceptions as redis_errors

from .._common.errors import StoreFullError, StoreUnavailableError
from .endpoint import Endpoint
from .topology import UnknownPrimaryError

# How long to keep trying when the cause is probably a mistake in the configuration.
_GRACE_SECONDS = 1.0
_PASSING_REPLIES = (
    redis_errors.AskError,  # the slot is moving; our scripts cannot run until it has arrived
    redis_errors.TryAgainError,
    redis_errors.ClusterDownError,
    redis_errors.ReadOnlyError,
)
_PASSING_PREFIXES = (
    *("BUSY ", "NOREPLICAS ", "UNBLOCKED ", "LATE "),
    *("ASK ", "MOVED ", "TRYAGAIN ", "CLUSTERDOWN ", "MASTERDOWN "),  # no classes in redis-py 5
    *("(ERR_IAM_EXHAUSTED)", "(ERR_IAM_OTHER)"),  # Memorystore could not check a login just now
)
# OpenSSL's codes for what only VERIFY_X509_STRICT refuses, such as a missing key identifier.
_STRICT_ONLY_CODES = range(80, 95)
_STRICT_REMEDY = (
    "The certificate fails the strict X.509 checks, which Python makes by default from 3.13. "
    "Have it reissued, or add ssl_exclude_verify_flags=VERIFY_X509_STRICT to the URL: "
    "the chain, the dates and the host name are then still verified"
)


def unavailable(endpoint: Endpoint, cause: str, may_have_landed: bool) -> StoreUnavailableError:
    cause = cause.partition(", with args beginning")[0]  # a refused HELLO quotes the login
    return StoreUnavailableError(f"Redis at {endpoint} {cause}", may_have_landed)


def raise_if_lasting(
    error: Exception, endpoint: Endpoint, *, elapsed: float, may_have_landed: bool, reached: bool
) -> None:
    """`reached` says whether this Redis has ever answered this client."""
    cause = None
    if isinstance(error, redis_errors.OutOfMemoryError):
        if not may_have_landed:
            raise StoreFullError(
                f"Redis at {endpoint} is out of memory. "
                "Delete sessions, set a ttl or raise maxmemory."
            ) from None
        cause = "ran out of memory during a retry"
    elif isinstance(error, redis_errors.AuthenticationError):
        if elapsed > _GRACE_SECONDS or "credential_provider" not in endpoint.settings:
            cause = "refused the login: authentication failed, check the user and password"
    elif isinstance(error, redis_errors.ResponseError):
        if not is_passing(error):
            cause = f"refused the call: {error}"
    elif _fails_strict_checks(error) and (not reached or elapsed > _GRACE_SECONDS):
        cause = f"cannot be reached: {str(error).rstrip('.')}. {_STRICT_REMEDY}"
    elif not reached and elapsed > _GRACE_SECONDS and _looks_misconfigured(error):
        cause = f"cannot be reached: {error}"
    if cause:
        raise unavailable(endpoint, cause, may_have_landed) from None


def is_passing(reply: Exception) -> bool:
    return isinstance(reply, _PASSING_REPLIES) or str(reply).startswith(_PASSING_PREFIXES)


def is_slot_moving(reply: Exception) -> bool:
    # By exact type, as a MovedError is an AskError too.
    is_typed = type(reply) in (redis_errors.AskError, redis_errors.TryAgainError)
    return is_typed or str(reply).startswith(("ASK ", "TRYAGAIN "))


def outdates_connections(reply: object) -> bool:
    """The address may lead to a new primary by now, or the server's clock has jumped."""
    return isinstance(reply, redis_errors.ReadOnlyError) or (
        isinstance(reply, Exception) and str(reply).startswith("LATE ")
    )


def _fails_strict_checks(error: Exception) -> bool:
    original = error.__context__  # redis-py raises a ConnectionError in its place
    return (
        isinstance(original, ssl.SSLCertVerificationError)
        and original.verify_code in _STRICT_ONLY_CODES
    )


def _looks_misconfigured(error: Exception) -> bool:
    """Not so for silence: Cloud Run's network can take a while to come up."""
    if isinstance(error, redis_errors.BusyLoadingError):
        return False
    refusals = (redis_errors.ConnectionError, redis_errors.InvalidResponse, ssl.SSLError)
    return isinstance(error, (*refusals, UnknownPrimaryError))

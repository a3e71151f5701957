"""The Python clients. They run on any platform and import nothing of the server."""

from executor.client.async_client import AsyncClient as AsyncClient
from executor.client.async_client import AsyncSession as AsyncSession
from executor.client.endpoint import TLS as TLS
from executor.client.errors import AuthenticationError as AuthenticationError
from executor.client.errors import BadRequestError as BadRequestError
from executor.client.errors import ConnectionFailedError as ConnectionFailedError
from executor.client.errors import ExecutorError as ExecutorError
from executor.client.errors import NotServingError as NotServingError
from executor.client.errors import RemoteFileNotFoundError as RemoteFileNotFoundError
from executor.client.errors import SandboxLostError as SandboxLostError
from executor.client.errors import ServerBusyError as ServerBusyError
from executor.client.errors import ServerStartError as ServerStartError
from executor.client.errors import SessionNotFoundError as SessionNotFoundError
from executor.client.errors import WorkspaceFullError as WorkspaceFullError
from executor.client.events import Event as Event
from executor.client.events import Output as Output
from executor.client.events import Started as Started
from executor.client.limits import Limits as Limits
from executor.client.limits import ServerInfo as ServerInfo
from executor.client.result import Display as Display
from executor.client.result import File as File
from executor.client.result import Result as Result
from executor.client.result import Status as Status
from executor.client.sync_client import Client as Client
from executor.client.sync_client import Session as Session

"""What the operator allows each tenant."""

import tomllib
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError


class Quota(BaseModel):
    """What is unset is bounded only by the server's own settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    running: int | None = Field(default=None, ge=1)
    sessions: int | None = Field(default=None, ge=0)
    memory: ByteSize | None = Field(default=None, ge=16 << 20)
    store: ByteSize | None = Field(default=None, ge=1)  # in place of --store-quota
    # The most that one request can ask for.
    max_timeout: float | None = Field(default=None, gt=0, le=365 * 86400)
    max_memory: ByteSize | None = Field(default=None, ge=16 << 20)
    max_cores: float | None = Field(default=None, ge=0.01, le=4096)
    max_processes: int | None = Field(default=None, ge=1)


class Quotas(BaseModel):
    model_config = ConfigDict(extra="forbid")

    default: Quota = Quota()
    tenants: dict[str, Quota] = {}

    @classmethod
    def load(cls, file: Path | None) -> Self:
        """Raises ValueError with what is wrong."""
        try:
            quotas = cls.model_validate(tomllib.loads(file.read_text("utf-8-sig")) if file else {})
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(f"{file}: {'; '.join(problems)}") from None
        except (OSError, ValueError) as error:
            raise ValueError(f"{file}: {getattr(error, 'strerror', error)}") from None
        for name, own in quotas.tenants.items():
            given = {field: getattr(own, field) for field in own.model_fields_set}
            quotas.tenants[name] = quotas.default.model_copy(update=given)
        return quotas

    def of(self, tenant: str) -> Quota:
        return self.tenants.get(tenant, self.default)

"""A GGUF on the Hugging Face hub. Its headers can be read before its weights are downloaded."""

import glob
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.errors import FileError
from ep_plugin.checkpoints.gguf.header import Header, parse_header
from ep_plugin.checkpoints.gguf.paths import choose, shards_of
from ep_plugin.errors import LoadError

logger = logging.getLogger(__name__)

_FIXES = {
    errors.OfflineModeIsEnabled: "Start once without HF_HUB_OFFLINE, which downloads it.",
    errors.GatedRepoError: "Accept its terms there, and set HF_TOKEN to that account's token.",
    errors.RepositoryNotFoundError: "Check its name. If it is private, set HF_TOKEN.",
    errors.RevisionNotFoundError: "Check the revision.",
}


class HubModel:
    """The files that `quant` stands for: on the hub, or in the cache if the hub does not answer."""

    def __init__(
        self,
        repository: str,
        quant: str,
        revision: str | None = None,
        cache: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        self._repository, self._revision = repository, revision
        self._cache, self._token = cache, token
        self._api = huggingface_hub.HfApi(token=token)
        self._folder: Path | None = None  # once the files are known to be on this machine
        place = repository
        try:
            with self._asking():
                self._commit, self._sizes = self._list()
        except FileError as error:
            self._folder = folder = self._cached_snapshot()
            if folder is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                logger.warning("ep-plugin: %s The copy in %s is used.", error, folder)
            place = f"the cached copy of {repository}"
            files = [path for path in folder.rglob("*") if path.is_file()]
            self._sizes = {str(path.relative_to(folder)): path.stat().st_size for path in files}
        self._files = shards_of(choose(self._sizes, quant, place), place, self._sizes)

    def headers(self) -> Checkpoint:
        """Its tensors need not be on this machine."""
        folder = self._folder or self._cached_snapshot(self._commit)
        if folder and all((folder / file).is_file() for file in self._files):
            return Checkpoint.open(folder / self._files[0])
        paths = [Path(self._repository, file) for file in self._files]
        return Checkpoint.of_shards(paths, self._remote_header)

    def download(self) -> Checkpoint:
        if self._folder is None:
            size = sum(self._sizes[file] for file in self._files)
            logger.info(
                "ep-plugin: fetching what the cache lacks of %s/%s (%.1f GB in %d files).",
                self._repository, self._files[0], size / 1e9, len(self._files),
            )  # fmt: skip
            # By the revision's name, so that the cache records its commit for a start offline.
            with self._asking():
                folder = self._api.snapshot_download(
                    self._repository,
                    revision=self._revision,
                    cache_dir=self._cache,
                    allow_patterns=[glob.escape(file) for file in self._files],
                )
            if Path(folder).name != self._commit:
                raise FileError(f"{self._repository} changed while it was read. Start again.")
            self._folder = Path(folder)
        return Checkpoint.open(self._folder / self._files[0])

    def _list(self) -> tuple[str | None, dict[str, int]]:
        found = self._api.model_info(
            self._repository,
            revision=self._revision,
            files_metadata=True,
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        return found.sha, {file.rfilename: file.size or 0 for file in found.siblings or ()}

    def _cached_snapshot(self, commit: str | None = None) -> Path | None:
        try:
            folder = self._api.snapshot_download(
                self._repository,
                revision=commit or self._revision,
                cache_dir=self._cache,
                local_files_only=True,
                ignore_patterns="*",
            )
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None
        return Path(folder)

    def _remote_header(self, path: Path) -> Header:
        size = self._sizes[str(path.relative_to(self._repository))]
        hub = huggingface_hub.HfFileSystem(token=self._token, skip_instance_cache=True)
        with (
            self._asking(),
            hub.open(str(path), revision=self._commit, size=size, cache_type="none") as file,
        ):
            return parse_header(file, path, size)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:  # each release of the hub's library has another HTTP client
            fixes = (fix for kind, fix in _FIXES.items() if isinstance(error, kind))
            fix = next(fixes, "Check the network, HF_ENDPOINT and the room in the cache.")
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise FileError(
                f"{self._repository} cannot be fetched from Hugging Face "
                f"({type(error).__name__}: {cause}). {fix}"
            ) from None

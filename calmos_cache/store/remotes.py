"""A cache at a URL, through fsspec. Each file is addressed by the path that it has, or would have, locally."""

import logging
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from queue import Empty, SimpleQueue

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from calmos_cache.common.errors import CalmosError
from calmos_cache.common.files import create_temporary_name, is_disk_full
from calmos_cache.store import files
from calmos_cache.store.maintenance import prepare_to_write
from calmos_cache.store.shards import Shard, read_clip_digests

SFTP_TIMEOUT_SECONDS = 60
# These have no directories, and show an upload only once it is complete.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
_INDEX_BLOCK_BYTES = 1 << 17  # a shard's `segments` table is at the start of the file

# Without a handler, Python prints paramiko's traceback for each connection error.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class Remote(AbstractContextManager["Remote"]):
    """Thread-safe. Of the paths that a remote lists, only digests and corpus names are used."""

    def __init__(self, url: str, root: Path, dry_run: bool = False) -> None:
        self.root, self.name, self._url = root, redact_credentials(url), url
        self.dry_run = dry_run
        self._restorable_sizes: dict[Path, int] = {}  # quarantined shards that a dry run treats as restored
        if not url or ("://" not in url and is_url(url)):  # not quoted, since it may contain a password
            raise CalmosError(
                "URL is empty, or has a colon but no ://. Pass a directory, or a URL such as s3://bucket/cache "
                "or sftp://host/path."
            )
        self._is_sftp = url.startswith(("sftp://", "ssh://"))
        with self._translate_errors("open"):
            self._first_client, self._remote_root = self._create_client()
        self.directory = Path(self._remote_root) if isinstance(self._first_client, LocalFileSystem) else None
        protocol = self._first_client.protocol
        self._is_object_store = not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)
        self._idle_clients: SimpleQueue[AbstractFileSystem] = SimpleQueue()
        self._idle_clients.put(self._first_client)

    def __exit__(self, *exception: object) -> None:
        while self._is_sftp and not self._idle_clients.empty():
            self._idle_clients.get().client.close()

    def list_directories(self, parent: Path) -> list[str]:
        return sorted(name for name, entry in self._list_entries(parent) if entry["type"] != "file")

    def list_files(self, directory: Path, suffix: str) -> dict[Path, int]:
        """Return the size of each content-named file."""
        sizes = {}
        for name, entry in sorted(self._list_entries(directory), key=lambda item: item[0]):
            # A link to a file has its size. Pipes and devices have none, and reading them may never end.
            is_file = entry["type"] == "file" or (entry.get("islink") and entry["size"])
            if is_file and files.is_content_name(name, suffix):
                sizes[directory / name] = entry["size"] or 0
        sizes |= {path: size for path, size in self._restorable_sizes.items() if path.parent == directory}
        return sizes

    def list_tree(self) -> tuple[dict[Path, int], list[files.CorruptFileError]]:
        """Return the size of every file, and an error for each unreadable directory. Empty if this is not a cache."""
        sizes: dict[Path, int] = {}
        errors: list[files.CorruptFileError] = []
        if {"corpora", "features"}.isdisjoint(self.list_directories(self.root)):
            return sizes, errors
        if self._is_object_store:  # one request for each 1,000 files
            with self._acquire_client("list", self.root) as client:
                entries = client.find(self._remote_root, detail=True)
            for name, entry in entries.items():
                sizes[self.root / PurePosixPath(name).relative_to(self._remote_root)] = entry["size"]
            return sizes, errors
        directories = [self.root]
        for directory in directories:
            may_follow_link = len(directory.relative_to(self.root).parts) < 3  # to a tier at most, so no loop
            try:
                for name, entry in self._list_entries(directory):
                    if entry["type"] == "file":
                        sizes[directory / name] = entry["size"] or 0
                    elif name not in ("", ".", "..") and (entry["type"] == "directory" or may_follow_link):
                        directories.append(directory / name)
            except files.UnreadableFileError as error:
                errors.append(error)
        return sizes, errors

    def create_missing_error(self) -> CalmosError:
        return CalmosError(f"There is no cache at {self.name}. Check the URL, or push one there first.")

    def read_bytes(self, path: Path) -> bytes:
        with self._acquire_client("read", path) as client:
            return client.cat_file(self._get_remote_path(path))

    def read_clip_digests(self, path: Path) -> list[str] | None:
        """Return the clips in a shard's index, unverified; None if the index is corrupt or unreadable."""
        with (
            suppress(files.CorruptFileError),
            self._acquire_client("read", path) as client,
            client.open(self._get_remote_path(path), block_size=_INDEX_BLOCK_BYTES, cache_type="blockcache") as file,
        ):
            file.read(1)  # fetch the first block outside h5py's lock, so that threads overlap
            return read_clip_digests(file)
        return None

    def read_shard_index(self, path: Path, byte_count: int) -> Shard:
        """Return the shard with a validated index. Its values cannot be read."""
        # One block then covers the index of a full shard, and little of a small shard's values.
        block_bytes = min(max(byte_count // 64, 1 << 14), 2 * _INDEX_BLOCK_BYTES)
        options = {"block_size": block_bytes, "cache_type": "blockcache", "size": byte_count}
        with (
            self._acquire_client("read", path) as client,
            AbstractBufferedFile(client, self._get_remote_path(path), **options) as file,
        ):
            file.read(1)  # as in `read_clip_digests`
            return Shard.from_index(path, file, byte_count)

    def is_shard_intact(self, path: Path) -> bool:
        """Read the entire shard, and verify its checksums."""
        with suppress(files.CorruptFileError, PermissionError), tempfile.TemporaryDirectory() as temporary_directory:
            copy_path = Path(self._get_remote_path(path) if self.directory else f"{temporary_directory}/shard")
            if not self.directory:
                self.download_file(path, copy_path)
            Shard(path, copy_path).verify_checksums()
            return True
        return False

    def download_file(self, path: Path, destination: Path) -> None:
        destination.touch()  # raises a local PermissionError here, where it is not attributed to the remote
        with self._acquire_client("read", path) as client:
            client.get_file(self._get_remote_path(path), str(destination))

    def prepare_to_upload(self) -> None:
        if self.directory:
            for shard in prepare_to_write(self.directory, self.dry_run):
                self._restorable_sizes[self.root / shard.path.relative_to(self.directory)] = shard.byte_count

    def upload_file(self, source: Path, path: Path) -> None:
        """Copy `source` to `path` atomically. A dry run only checks that a directory is writable."""
        target = self._get_remote_path(path)
        if self.directory:
            files.require_writable(Path(target))
        if self.dry_run:
            return
        with self._acquire_client("write", path) as client:
            if self.directory:
                with files.write_cache_file(Path(target)) as temporary_path:
                    shutil.copyfile(source, temporary_path)
            elif self._is_object_store:
                client.put_file(str(source), target)
            else:
                temporary_target = self._get_remote_path(path.with_name(create_temporary_name()))
                self._create_directory(client, PurePosixPath(target).parent)
                client.put_file(str(source), temporary_target)
                self._inherit_permissions(client, temporary_target)
                client.mv(temporary_target, target)

    def format_path(self, path: Path) -> str:
        return "/".join([self.name.rstrip("/"), *path.relative_to(self.root).parts])

    def _create_directory(self, client: AbstractFileSystem, directory: PurePosixPath) -> None:
        if directory == directory.parent or client.exists(str(directory)):
            return
        self._create_directory(client, directory.parent)
        try:
            client.makedirs(str(directory), exist_ok=True)
        except Exception:
            if not client.exists(str(directory)):  # otherwise a concurrent upload created it
                raise
        if PurePosixPath(self._remote_root) in directory.parents:
            self._inherit_permissions(client, str(directory))

    def _inherit_permissions(self, client: AbstractFileSystem, remote_path: str) -> None:
        if self._is_sftp:
            files.inherit_group_permissions(remote_path, self._remote_root, client.ftp)

    def _get_remote_path(self, path: Path) -> str:
        if path in self._restorable_sizes:
            path = path.with_suffix(".damaged")
        return "/".join([self._remote_root.rstrip("/"), *path.relative_to(self.root).parts]) or "/"

    def _list_entries(self, directory: Path) -> list[tuple[str, dict]]:
        with self._acquire_client("list", directory) as client, suppress(FileNotFoundError):
            entries = client.ls(self._get_remote_path(directory), detail=True)
            return [(entry["name"].rstrip("/").rpartition("/")[2], entry) for entry in entries]
        return []

    def _create_client(self) -> tuple[AbstractFileSystem, str]:
        """Return a new client, and the cache's path on it. A cached instance would serve stale listings."""
        timeouts = {"timeout": SFTP_TIMEOUT_SECONDS} if self._is_sftp else {}
        client, remote_root = url_to_fs(self._url, skip_instance_cache=True, **timeouts)
        if self._is_sftp:
            client.ftp.get_channel().settimeout(SFTP_TIMEOUT_SECONDS)
        return client, remote_root

    @contextmanager
    def _acquire_client(self, operation: str, path: Path) -> Iterator[AbstractFileSystem]:
        """Yield a client for exclusive use: threads that share an SFTP or FTP connection deadlock."""
        with self._translate_errors(operation, path):
            if self._first_client.async_impl:  # thread-safe, with an internal connection pool
                yield self._first_client
                return
            try:
                client = self._idle_clients.get_nowait()
            except Empty:
                client, _ = self._create_client()
            try:
                yield client
            finally:
                self._idle_clients.put(client)

    @contextmanager
    def _translate_errors(self, operation: str, path: Path | None = None) -> Iterator[None]:
        """Report only an error's type, since its text may contain a URL or a key."""
        try:
            yield
        except CalmosError:
            raise
        except Exception as error:
            if is_disk_full(error):
                raise
            remedy = "Check the URL, the network and your credentials. Running the command again resumes."
            if isinstance(error, ImportError):
                remedy = "Install calmos-cache's [s3] or [sftp] extra, or the package that fsspec needs for the URL."
            elif isinstance(error, PermissionError):
                if path and operation != "write" and not self._is_object_store:
                    raise files.create_permission_error(path, self.format_path(path)) from None
                remedy = "Permission denied: check your credentials and the permissions on the remote."
            location = self.format_path(path) if path else self.name
            raise CalmosError(f"Cannot {operation} {location} ({type(error).__name__}). {remedy}") from None


def is_url(location: str) -> bool:
    """Whether `location` starts with a protocol, or with `host:` as in scp. A drive letter is neither."""
    return bool(re.match(r"[^/\\]{2,}:", location))


def redact_credentials(url: str) -> str:
    """Replace anything that may be a user name or a password with `...`, and drop the query, which may be signed."""
    protocol, separator, remainder = url.partition("://")
    if not separator:
        return url
    location, _, query = remainder.partition("?")
    if "@" in query:
        return f"{protocol}://..."
    user_info, at_sign, host_and_path = location.rpartition("@")
    # A password may contain a slash, so an @ belongs to the path only if no colon comes before it.
    is_in_path = ":" not in user_info and "/" in user_info.partition("@")[0]
    return f"{protocol}://...@{host_and_path}" if at_sign and not is_in_path else f"{protocol}://{location}"

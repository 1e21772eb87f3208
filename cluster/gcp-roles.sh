#!/bin/sh
# Makes the accounts that gcp.yaml gives its nodes. Run it once: cluster/gcp-roles.sh PROJECT BUCKET
set -eu
project=$1 bucket=$2

member() { echo "serviceAccount:raydialog-$1@$project.iam.gserviceaccount.com"; }
grant() {
    gcloud projects add-iam-policy-binding "$project" --member="$(member "$1")" --role="roles/$2" \
        --condition=None
}

gcloud iam service-accounts create raydialog-head --project="$project"
gcloud iam service-accounts create raydialog-worker --project="$project"
sleep 60  # A new account can take this long to be known everywhere.

for node in head worker; do
    grant $node artifactregistry.reader
    # Tune's first folder makes Arrow read the bucket's metadata, which objectAdmin alone may not.
    for role in storage.objectAdmin storage.legacyBucketReader; do
        gcloud storage buckets add-iam-policy-binding "gs://$bucket" --member="$(member $node)" \
            --role="roles/$role"
    done
done
# For the autoscaler.
for role in compute.admin iam.serviceAccountUser iam.roleViewer; do
    grant head $role
done

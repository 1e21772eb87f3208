# The roles that aws.yaml gives its nodes. Make them once:
#   aws cloudformation deploy --stack-name raydialog --template-file cluster/aws-roles.yaml \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR-BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket:
    Type: String
    Description: The bucket that sweeps write to.

Resources:
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raydialog-worker, Roles: [{Ref: WorkerRole}]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raydialog-head, Roles: [{Ref: HeadRole}]}

  EveryNode:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}
          - Effect: Allow  # To pull the image.
            Action:
              - ecr:GetAuthorizationToken
              - ecr:BatchCheckLayerAvailability
              - ecr:BatchGetImage
              - ecr:GetDownloadUrlForLayer
            Resource: "*"
  Autoscaler:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["ec2:Describe*", "ec2:RunInstances", "ec2:CreateTags", "ec2:TerminateInstances"]
            Resource: "*"
          - Effect: Allow  # Ray's own role lacks this, and so can't start a worker that has a role.
            Action: iam:PassRole
            Resource: {Fn::GetAtt: [WorkerRole, Arn]}
          - Effect: Allow  # An account's first spot instance makes this role.
            Action: iam:CreateServiceLinkedRole
            Resource: "*"
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
          - Effect: Allow  # To look up the machine image.
            Action: ssm:GetParameters
            Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/*"}
